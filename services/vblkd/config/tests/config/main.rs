//! Loads configs from real files, as `vblk` does, and judges the graph or the message.

#![forbid(unsafe_code)]

mod drives;
mod endpoints;
mod fragments;
mod graph;
mod keys;
mod paths;
mod sizes;
mod text;
mod writers;

use std::fs;
use std::path::PathBuf;

use tempfile::TempDir;
use vblk_config::{Config, Error, Kind};

const EXAMPLE: &str = include_str!("../../../../../vblk.toml");

/// Nodes to build on. They follow a test's own text, which so starts at line 1.
const BASE: &str = "
[file.a]\npath = 'a.img'
[file.b]\npath = 'b.img'
[file.ro]\npath = 'ro.img'\nread_only = true
[file.store]\npath = 'store.img'
[snap.pool]\non = 'store'\nvolumes = { web = '2G' }
";

struct Folder(TempDir);

impl Folder {
    fn new() -> Self {
        // Not $TMPDIR, which may leave no room for a socket path.
        Self(TempDir::new_in("/tmp").unwrap())
    }

    fn join(&self, name: &str) -> PathBuf {
        self.0.path().canonicalize().unwrap().join(name)
    }

    fn load_exactly(&self, bytes: impl AsRef<[u8]>) -> Result<Config, Error> {
        fs::write(self.join("vblk.toml"), bytes).unwrap();
        Config::load(&self.join("vblk.toml"), vblk_kinds::ALL)
    }

    fn load(&self, text: &str) -> Result<Config, Error> {
        self.load_exactly(format!("{text}{BASE}"))
    }
}

#[track_caller]
fn accepted(text: &str) -> Config {
    Folder::new().load(text).unwrap_or_else(|error| panic!("{error}"))
}

/// The settings of the node named `x`.
#[track_caller]
fn kind(text: &str) -> Kind {
    let config = accepted(text);
    config.nodes[config.find("x").unwrap()].kind.clone()
}

#[track_caller]
fn refused(text: &str, line: usize, words: &[&str]) {
    says(Folder::new().load(text), Some(line), words);
}

#[track_caller]
fn says(result: Result<Config, Error>, line: Option<usize>, words: &[&str]) {
    let error = result.expect_err("the config was accepted");
    let report = error.to_string();
    assert_eq!(error.line(), line, "{report}");
    assert!(report.len() < 2000, "the report has {} bytes", report.len());
    if let Some(line) = line {
        assert!(report.contains(&format!(".toml:{line}: ")) && report.contains('^'), "{report}");
    }
    for word in words {
        assert!(report.contains(word), "no {word:?} in:\n{report}");
    }
}
