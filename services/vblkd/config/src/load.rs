//! The way from a file to a [`Config`]: text, tables, nodes, edges, writers, and then paths.

use std::collections::HashMap;
use std::path::{Path, PathBuf};

use crate::error::{Error, Fault};
use crate::graph::Config;
use crate::layer::LayerKind;
use crate::name::check_name;
use crate::paths::{CONTROL_SOCKET, Home, too_long_for_a_socket};
use crate::table::{Entry, Table, entries};
use crate::{claims, kinds, link, source, writers};

pub const MAX_NODES: usize = 1024;
const SHORTER_RUN_DIR: &str = "set `run_dir` to a short, absolute path above the first table";

impl Config {
    /// Reads and validates the config at `path`. Opens no other file, and makes nothing.
    pub fn load(path: &Path, layers: &'static [LayerKind]) -> Result<Self, Error> {
        let config = read(path, &source::read(path)?, |top, home| build(top, home, layers))?;
        // Most likely a file cut short, and reloading it would drop every disk.
        if config.nodes.is_empty() {
            let message = "the config has no nodes; start with a [file.NAME] and a [disk.NAME]";
            return Err(Error::whole_file(path, message));
        }
        // A `run_dir` that is given has been checked already, where its line can be shown.
        match too_long_for_a_socket(&config.control_socket()) {
            Some(message) => Err(Error::whole_file(path, format!("{message}; {SHORTER_RUN_DIR}"))),
            None => Ok(config),
        }
    }
}

/// The run directory of the config at `path`, of which only that key need be right: a stack can
/// still be watched and stopped after a bad edit.
pub fn run_dir_of(path: &Path) -> Result<PathBuf, Error> {
    let text = source::read(path)?;
    let find = |text: &str| {
        read(path, text, |top, home| home.run_dir(top.iter().find(|entry| entry.key == "run_dir")))
    };
    find(&text).or_else(|error| {
        let top = text.lines().take_while(|line| !line.trim_start().starts_with('['));
        let lines: Vec<_> = top.filter(|line| line.contains("run_dir")).collect();
        find(&lines.join("\n")).map_err(|_| error)
    })
}

fn read<T>(
    path: &Path,
    text: &str,
    then: impl FnOnce(&[Entry], &Home) -> Result<T, Fault>,
) -> Result<T, Error> {
    let home = Home::of(path)
        .map_err(|e| Error::whole_file(path, format!("cannot resolve the config's folder: {e}")))?;
    source::parse(text)
        .and_then(|root| then(&entries(&root), &home))
        .map_err(|fault| fault.render(path, text))
}

fn build(top: &[Entry], home: &Home, layers: &'static [LayerKind]) -> Result<Config, Fault> {
    let given = top.iter().find(|entry| entry.key == "run_dir");
    let run_dir = home.run_dir(given)?;
    if let Some((entry, message)) = given.zip(too_long_for_a_socket(&run_dir.join(CONTROL_SOCKET)))
    {
        return Err(entry.fault(message).help(SHORTER_RUN_DIR));
    }
    let drafts = tables(top, layers)?.into_iter().map(|table| kinds::draft(table, home, layers));
    let (drafts, mut nodes) = link::link(drafts.collect::<Result<_, _>>()?)?;
    writers::mark(&mut nodes, &drafts);
    let config = Config { path: home.config.clone(), run_dir, nodes, kinds: layers };
    writers::check(&config, &drafts)?;
    claims::check(&config, &drafts)?;
    Ok(config)
}

/// Every `[KIND.NAME]`, in the order of the file.
fn tables<'a>(top: &[Entry<'a>], layers: &[LayerKind]) -> Result<Vec<Table<'a>>, Fault> {
    let mut tables = Vec::new();
    for kind in top.iter().filter(|entry| entry.key != "run_dir") {
        kinds::check_kind(kind, layers)?;
        let unnamed = || {
            Fault::new(&kind.key_span, format!("a {} needs a name", kind.key))
                .help(format!("head its table with [{}.NAME], in single brackets", kind.key))
        };
        let nodes = kind.value.as_table().filter(|nodes| !nodes.is_empty()).ok_or_else(unnamed)?;
        for node in entries(nodes) {
            let body = node.value.as_table().ok_or_else(unnamed)?;
            if tables.len() == MAX_NODES {
                return Err(Fault::new(
                    &node.key_span,
                    format!("a config has at most {MAX_NODES} nodes"),
                )
                .help("split it into several configs"));
            }
            tables.push(Table {
                kind: kind.key,
                name: node.key,
                span: node.key_span,
                entries: entries(body),
            });
        }
    }
    tables.sort_by_key(|table| table.span.start);
    check_names(&tables)?;
    Ok(tables)
}

fn check_names(tables: &[Table]) -> Result<(), Fault> {
    let mut seen = HashMap::new();
    for table @ Table { name, span, .. } in tables {
        check_name(name).map_err(|e| Fault::new(span, e))?;
        if *name == "router" {
            return Err(Fault::new(span, "the name `router` is taken by vblk's own process")
                .help("choose another"));
        }
        if let Some(first) = seen.insert(name, table) {
            return Err(Fault::new(span, format!("the name `{name}` is used twice"))
                .also(&first.span, format!("a {} has it already", first.kind))
                .help("rename one: names are unique across kinds"));
        }
    }
    Ok(())
}
