//! One file of a config, with all that can be checked by looking at it alone.
//!
//! A [`Source`] owns its data and has asked the file system all that the later checks need. So a
//! config with one file changed is put together without reading or resolving the others again.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::claims::{self, Claim};
use crate::error::{Error, Fault, Span};
use crate::graph::Kind;
use crate::identity::Resolver;
use crate::kinds::{self, Draft};
use crate::layer::LayerKind;
use crate::load::{MAX_NODES, too_many_nodes};
use crate::name::check_name;
use crate::paths::Home;
use crate::table::{Entry, Table, entries};
use crate::text::{self, Text};

/// The most workers that a router has.
pub const MAX_WORKERS: usize = 16;
/// The keys that go above the first table of the main file.
pub(crate) const TOP_KEYS: [&str; 2] = ["run_dir", "workers"];

/// The main file of a config, or one of its fragments.
#[derive(Debug)]
pub struct Source {
    pub(crate) file: Arc<Text>,
    /// Only the main file has one, given or by default.
    pub(crate) run_dir: Option<PathBuf>,
    pub(crate) workers: Option<usize>,
    /// In the order of the file.
    pub(crate) nodes: Vec<Declaration>,
    pub(crate) additions: Vec<Addition>,
}

/// One `[KIND.NAME]`: a node that is valid by itself, and not yet tied to the others.
#[derive(Debug)]
pub(crate) struct Declaration {
    pub file: Arc<Text>,
    pub name: String,
    /// Where the name is.
    pub span: Span,
    pub kind: Kind,
    /// What `on` says, and where.
    pub on: Vec<(String, Span)>,
    pub read_only: bool,
    pub claims: Vec<Claim>,
    /// For a pool: where it lists its volumes.
    pub volumes_span: Span,
}

/// A fragment's `[snap.POOL.volumes]`: more volumes for a pool that another file defines.
#[derive(Debug)]
pub(crate) struct Addition {
    pub kind: &'static str,
    pub pool: String,
    /// Where the pool's name is.
    pub span: Span,
    pub volumes: BTreeMap<String, u64>,
    pub volumes_span: Span,
}

impl Declaration {
    /// `fault` is in this node's table.
    pub fn refuse(&self, fault: Fault) -> Error {
        fault.render(&self.file)
    }
}

/// What parsing a file takes, besides its text.
pub(crate) struct Parser<'a> {
    pub home: &'a Home,
    pub layers: &'a [LayerKind],
    pub resolver: Resolver,
}

impl Parser<'_> {
    pub fn parse(&mut self, file: Text, is_main: bool) -> Result<Source, Error> {
        let file = Arc::new(file);
        let source = text::parse(&file.text)
            .and_then(|root| self.read_tables(&file, &entries(&root), is_main));
        source.map_err(|fault| fault.render(&file))
    }

    fn read_tables(
        &mut self,
        file: &Arc<Text>,
        top: &[Entry],
        is_main: bool,
    ) -> Result<Source, Fault> {
        if let Some(entry) = top.iter().find(|entry| !is_main && TOP_KEYS.contains(&entry.key)) {
            return Err(entry
                .key_fault(format!("a fragment cannot set `{}`", entry.key))
                .help(format!("move it to {}", self.home.config.display())));
        }
        let given = |key| top.iter().find(|entry| entry.key == key);
        let run_dir = is_main.then(|| self.home.checked_run_dir(given("run_dir"))).transpose()?;
        let workers = given("workers").map(|entry| entry.number(1..=MAX_WORKERS)).transpose()?;
        let mut source = Source {
            file: file.clone(),
            run_dir,
            workers,
            nodes: Vec::new(),
            additions: Vec::new(),
        };
        for table in tables(top, self.layers)? {
            if !is_main && let Some(addition) = self.addition(&table)? {
                source.additions.push(addition);
            } else {
                source.nodes.push(self.declare(file, table)?);
            }
        }
        Ok(source)
    }

    /// A table that has nothing but `volumes`, which its kind reads as it would a whole pool's.
    fn addition(&self, table: &Table) -> Result<Option<Addition>, Fault> {
        let layer = self.layers.iter().find(|layer| layer.name == table.kind);
        let ([entry @ Entry { key: "volumes", .. }], Some(layer)) = (&table.entries[..], layer)
        else {
            return Ok(None);
        };
        Ok((layer.parse)(table, self.home)?.volumes.map(|volumes| Addition {
            kind: layer.name,
            pool: table.name.to_owned(),
            span: table.span.clone(),
            volumes,
            volumes_span: entry.key_span.clone(),
        }))
    }

    fn declare(&mut self, file: &Arc<Text>, table: Table) -> Result<Declaration, Fault> {
        let Draft { table, kind, on, read_only } = kinds::draft(table, self.home, self.layers)?;
        Ok(Declaration {
            file: file.clone(),
            name: table.name.to_owned(),
            claims: claims::of(&kind, &table, &mut self.resolver),
            kind,
            on: on.into_iter().map(|(text, span)| (text.to_owned(), span)).collect(),
            read_only,
            volumes_span: table.get("volumes").map_or(&table.span, |it| &it.key_span).clone(),
            span: table.span,
        })
    }
}

/// Every `[KIND.NAME]`, in the order of the file.
fn tables<'a>(top: &[Entry<'a>], layers: &[LayerKind]) -> Result<Vec<Table<'a>>, Fault> {
    let mut tables = Vec::new();
    for kind in top.iter().filter(|entry| !TOP_KEYS.contains(&entry.key)) {
        kinds::check_kind(kind, layers)?;
        let unnamed = || {
            Fault::new(&kind.key_span, format!("a {} needs a name", kind.key))
                .help(format!("head its table with [{}.NAME], in single brackets", kind.key))
        };
        let nodes = kind.value.as_table().filter(|nodes| !nodes.is_empty()).ok_or_else(unnamed)?;
        for node in entries(nodes) {
            let body = node.value.as_table().ok_or_else(unnamed)?;
            if tables.len() == MAX_NODES {
                return Err(too_many_nodes(&node.key_span));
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
    for Table { name, span, .. } in &tables {
        check_name(name).map_err(|e| Fault::new(span, e))?;
        if *name == "router" {
            return Err(Fault::new(span, "the name `router` is taken by vblk's own process")
                .help("choose another"));
        }
    }
    Ok(tables)
}

impl Source {
    pub fn path(&self) -> &Path {
        &self.file.path
    }

    pub fn text(&self) -> &str {
        &self.file.text
    }

    /// The names of the nodes that it defines.
    pub fn node_names(&self) -> impl Iterator<Item = &str> {
        self.nodes.iter().map(|node| &*node.name)
    }

    pub fn defines_a_disk(&self) -> bool {
        self.nodes.iter().any(|node| matches!(node.kind, Kind::Disk(_)))
    }

    /// The volumes that it adds to other files' pools, each as its pool, its name and its size.
    pub fn added_volumes(&self) -> impl Iterator<Item = (&str, &str, u64)> {
        self.additions
            .iter()
            .flat_map(|it| it.volumes.iter().map(|(name, size)| (&*it.pool, name.as_str(), *size)))
    }

    /// Whether the two differ in nothing but comments, spacing and spelling.
    pub fn means_the_same_as(&self, other: &Self) -> bool {
        fn meaning(node: &Declaration) -> (&str, &Kind, Vec<&str>, bool) {
            let on = node.on.iter().map(|(text, _)| text.as_str()).collect();
            (&node.name, &node.kind, on, node.read_only)
        }
        (&self.run_dir, self.workers) == (&other.run_dir, other.workers)
            && self.nodes.iter().map(meaning).eq(other.nodes.iter().map(meaning))
            && self.added_volumes().eq(other.added_volumes())
    }
}
