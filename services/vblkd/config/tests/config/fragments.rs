//! The files in `STEM.d` are part of the config.

use std::fs;
use std::os::unix::fs::symlink;

use vblk_config::{Config, Error, Kind};

use crate::{Folder, says};

const ONE: &str = "[snap.pool.volumes]\none = '1G'\n[disk.one]\non = 'pool/one'\nnbd = 'one.nbd'\n";

impl Folder {
    fn fragment(&self, name: &str, text: impl AsRef<[u8]>) {
        fs::create_dir_all(self.join("vblk.d")).unwrap();
        fs::write(self.join("vblk.d").join(name), text).unwrap();
    }
}

fn with(fragments: &[(&str, &str)]) -> Result<Config, Error> {
    let folder = Folder::new();
    fragments.iter().for_each(|(name, text)| folder.fragment(name, text));
    folder.load("")
}

fn volumes(config: &Config, pool: &str) -> Vec<String> {
    config.nodes[config.find(pool).unwrap()].kind.volumes().unwrap().keys().cloned().collect()
}

#[test]
fn fragment_adds_a_volume_and_its_paths_are_relative_to_the_main_file() {
    let config = with(&[("one.toml", ONE)]).unwrap();
    assert_eq!(volumes(&config, "pool"), ["one", "web"]);
    let Kind::Disk(disk) = &config.nodes[config.find("one").unwrap()].kind else { panic!() };
    assert_eq!(disk.nbd, Some(vblk_config::Address::Unix(config.path.with_file_name("one.nbd"))));
}

#[test]
fn pool_may_be_in_a_later_fragment_than_its_volumes() {
    let pool = "snap.late = { on = 'a', volumes.own = '1G' }";
    let config = with(&[("a.toml", "snap.late.volumes.added = '1G'"), ("z.toml", pool)]).unwrap();
    assert_eq!(volumes(&config, "late"), ["added", "own"]);
}

#[test]
fn backups_and_drafts_are_ignored() {
    let names = ["x.toml~", ".x.toml", ".#x.toml", "#x.toml#", ".x.toml.swp", "x.toml.bak", "x"];
    assert_eq!(with(&names.map(|name| (name, "not TOML"))).unwrap().nodes.len(), 5);
}

#[test]
fn another_stem_has_another_folder() {
    let folder = Folder::new();
    folder.fragment("x.toml", "not TOML");
    fs::create_dir(folder.join("lab.d")).unwrap();
    fs::write(folder.join("lab.d/web.toml"), "disk.web.on = 'a'").unwrap();
    fs::write(folder.join("lab.toml"), "file.a.path = 'a'").unwrap();
    assert_eq!(Config::load(&folder.join("lab.toml"), vblk_kinds::ALL).unwrap().nodes.len(), 2);
}

#[test]
fn errors_name_the_fragment_and_the_other_party() {
    let refused = |text: &str, line, words: &[&str]| {
        let words = [words, &["vblk.d/two.toml:"]].concat();
        says(with(&[("one.toml", ONE), ("two.toml", text)]), Some(line), &words);
    };
    refused("\n[disk.two]\non = ", 3, &["invalid TOML"]);
    refused("[disk.two]\non = 'nothing'", 2, &["no node is named"]);
    refused("[disk.a]\non = 'b'", 1, &["`a` is used twice", "vblk.toml:2", "[file.a]"]);
    refused("[disk.two]\non = 'pool/one'", 2, &["both write", "one.toml:4"]);
    refused("[disk.two]\non = 'a'\nnbd = './one.nbd'", 3, &["is already the `nbd`", "one.toml:5"]);
    refused("[snap.pool.volumes]\none = '1G'", 1, &["listed twice", "one.toml:1"]);
    refused("[snap.pool.volumes]\nweb = '2G'", 1, &["listed twice", "vblk.toml:"]);
    refused("[snap.pool.volumes]\ntwo = 7", 2, &["at least 512 bytes"]);
    refused("[snap.pol.volumes]\ntwo = '1G'", 1, &["no file defines a pool", "mean `pool`?"]);
    refused("[snap.a.volumes]\ntwo = '1G'", 1, &["no file defines a pool"]);
    refused("[snap.pool]\nwhen_full = 'fail'", 1, &["has no `on`"]);
    refused("run_dir = '/run/x'", 1, &["a fragment cannot set `run_dir`"]);
    refused("workers = 2", 1, &["a fragment cannot set `workers`"]);
    refused("[file.two]\npath = 'vblk.d/x.toml'", 2, &["the name of a fragment"]);
    refused("[file.two]\npath = 'vblk.d'", 2, &["the folder of the config's fragments"]);
}

#[test]
fn fragment_that_is_no_file_is_refused() {
    let folder = Folder::new();
    fs::create_dir_all(folder.join("vblk.d/x.toml")).unwrap();
    says(folder.load(""), None, &["x.toml: a fragment must be a regular file"]);
    fs::remove_dir(folder.join("vblk.d/x.toml")).unwrap();
    symlink("../elsewhere", folder.join("vblk.d/x.toml")).unwrap();
    says(folder.load(""), None, &["x.toml: cannot read"]);
    fs::write(folder.join("elsewhere"), ONE).unwrap();
    assert!(folder.load("").unwrap().find("one").is_some());
}

#[test]
fn limit_on_nodes_counts_all_files() {
    let disks = |from: usize| -> String {
        (from..from + 8190).map(|i| format!("disk.d{i}.on = 'pool/v{i}'\n")).collect()
    };
    let result = with(&[("one.toml", &disks(0)), ("two.toml", &disks(8190))]);
    says(result, Some(8190), &["two.toml", "at most 16384 nodes"]);
}

#[test]
fn config_with_one_fragment_changed_is_what_a_load_gives() {
    let folder = Folder::new();
    let before = folder.load("").unwrap();
    let mut files = before.sources().clone();
    files.set("one", Some(files.parse_fragment("one", ONE.into()).unwrap()));
    let derived = files.link().unwrap();
    folder.fragment("one.toml", ONE);
    assert_eq!(derived, folder.load("").unwrap());

    let changed =
        || Vec::from_iter(derived.sources().read_again().unwrap().differences(derived.sources()));
    assert!(changed().is_empty());
    folder.fragment("one.toml", format!("# more\n{ONE}"));
    folder.fragment("new.toml", "");
    assert_eq!(changed(), ["new", "one"]);
    fs::remove_dir_all(folder.join("vblk.d")).unwrap();
    assert_eq!(changed(), ["one"]);
}
