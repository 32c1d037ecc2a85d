//! The way from files to a [`Config`].
//!
//! [`Sources::read`] checks each file alone: its text, its tables and their keys.
//! [`Sources::link`] checks them together: names, volumes, edges, writers, and then paths. Its cost
//! is about linear in the number of nodes, and it reads no file.

use std::path::{Path, PathBuf};

use crate::config::Config;
use crate::error::{Error, Fault, Span};
use crate::layer::LayerKind;
use crate::link::{Declarations, Linked};
use crate::paths::{Home, SHORTER_RUN_DIR, too_long_for_a_socket};
use crate::sources::{MAIN, Sources};
use crate::table::entries;
use crate::text::{self, Text};
use crate::{claims, volumes, writers};

pub const MAX_NODES: usize = 16_384;

pub(crate) fn too_many_nodes(span: &Span) -> Fault {
    Fault::new(span, format!("a config has at most {MAX_NODES} nodes"))
        .help("split it into several configs")
}

impl Config {
    /// Reads and validates the config at `path`, with its fragments. Opens no other file, and
    /// makes nothing. `kinds` are the kinds of layer that it may have.
    pub fn load(path: &Path, kinds: &'static [LayerKind]) -> Result<Self, Error> {
        Sources::read(path, kinds)?.link()
    }
}

impl Sources {
    /// Validates the files as one config.
    pub fn link(self) -> Result<Config, Error> {
        let Some((main, run_dir)) = self.get(MAIN).and_then(|it| Some((it, it.run_dir.clone()?)))
        else {
            return Err(Error::whole_file(&self.home.config, "the config is in no file"));
        };
        let declarations = Declarations::new(self.iter().flat_map(|(_, it)| &it.nodes).collect())?;
        // Most likely a file cut short, and reloading it would drop every disk.
        if declarations.all.is_empty() {
            let message = "the config has no nodes; start with a [file.NAME] and a [disk.NAME]";
            return Err(Error::whole_file(main.path(), message));
        }
        let kinds = volumes::merge(&self, &declarations)?;
        let Linked { mut nodes, declared, by_name } = declarations.link(kinds)?;
        writers::mark(&mut nodes, &declared);
        let path = self.home.config.clone();
        let config = Config {
            path,
            run_dir,
            workers: main.workers,
            nodes,
            kinds: self.kinds,
            by_name,
            sources: self.clone(),
        };
        writers::check(&config, &declared)?;
        claims::check(&config, &declared)?;
        // A `run_dir` that is given has been checked already, where its line can be shown.
        if let Some(message) = too_long_for_a_socket(&config.control_socket()) {
            return Err(Error::whole_file(main.path(), format!("{message}; {SHORTER_RUN_DIR}")));
        }
        Ok(config)
    }
}

/// The run directory of the config at `path`, of which only that key need be right: a stack can
/// still be watched and stopped after a bad edit. It reads no fragment.
pub fn run_dir_of(path: &Path) -> Result<PathBuf, Error> {
    let file = text::read(path)?;
    let home = Home::find(path)?;
    let find = |file: &Text| {
        let root = text::parse(&file.text);
        root.and_then(|root| home.run_dir(entries(&root).iter().find(|it| it.key == "run_dir")))
            .map_err(|fault| fault.render(file))
    };
    find(&file).or_else(|error| {
        let top = file.text.lines().take_while(|line| !line.trim_start().starts_with('['));
        let lines: Vec<_> = top.filter(|line| line.contains("run_dir")).collect();
        find(&Text { path: path.to_owned(), text: lines.join("\n") }).map_err(|_| error)
    })
}
