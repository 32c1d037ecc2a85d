//! Runs the manual's examples, as they stand there. Each has a name after its language.

mod functions;
mod guests;
mod howto;
mod install;
mod reference;
mod tutorial;

use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use vblk_testkit::{Process, Stack, tools_cache};

pub const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// Built in, because some tests run in a guest.
macro_rules! pages {
    ($($name:literal)*) => {
        [include_str!("../../../README.md"), $(include_str!(concat!("../../../docs/", $name, ".md"))),*]
    };
}

const PAGES: &[&str] = &pages!(
    "ceph" "classifiers" "commands" "config" "controller" "disks" "encryption" "functions" "guests"
    "howto" "install" "nvme" "record" "remote" "sharing" "snapshots" "tutorial" "vdisk" "watching"
);

/// The first line and the rest of each block of code.
fn blocks(page: &str) -> impl Iterator<Item = (&str, &str)> {
    page.split("```").skip(1).step_by(2).map(|block| block.split_once('\n').unwrap())
}

#[track_caller]
pub fn example(name: &str) -> &'static str {
    let mut all = PAGES.iter().flat_map(|page| blocks(page));
    all.find(|(head, _)| head.split(' ').nth(1) == Some(name)).expect(name).1
}

/// Puts a script ahead of any program of that name, for the examples that run in this folder.
fn stand_in(stack: &Stack, name: &str, script: &str) {
    let path = stack.path("bin").join(name);
    fs::create_dir_all(stack.path("bin")).unwrap();
    // A file that this process had open for writing could be busy in a child that another test forks.
    stack.tool("sh -c").arg(r#"printf '#!/bin/sh\n%s\n' "$1" >"$0""#).arg(&path).arg(script).ok();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

/// A shell in the stack's folder, that finds its executable and the tools, and needs no `sudo`.
pub fn shell(stack: &Stack, script: &str) -> Command {
    let ours = [stack.path("bin"), stack.exe().parent().unwrap().into(), tools_cache().join("bin")];
    let path = env::var_os("PATH").unwrap();
    let path = ours.into_iter().chain(env::split_paths(&path)).chain(["/sbin".into()]);
    let sudo = r#"sudo() { program=$(which "$1"); shift; "$program" "$@"; }"#;
    let mut shell = Command::new("/bin/sh");
    shell.arg("-euc").arg(format!("{sudo}\n{script}")).current_dir(stack.dir());
    shell
        .env("PATH", env::join_paths(path).unwrap())
        .env_remove("DISPLAY")
        .env_remove("WAYLAND_DISPLAY");
    shell
}

#[track_caller]
fn follow(stack: &Stack, name: &str) -> String {
    Process::spawn(&mut shell(stack, example(name))).wait().ok()
}

/// For a build, which has no deadline: a first one takes as long as the machine is busy.
#[track_caller]
pub fn build(shell: &mut Command) {
    let output = shell.env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0").output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

fn files(folder: &Path, extension: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let inside = |path: PathBuf| if path.is_dir() { files(&path, extension) } else { vec![path] };
    paths
        .flat_map(inside)
        .filter(|path| path.extension().is_some_and(|it| it == extension))
        .collect()
}

fn pages() -> impl Iterator<Item = (PathBuf, String)> {
    let paths = files(&Path::new(SOURCE).join("docs"), "md").into_iter();
    let paths = paths.chain(["README.md", "CHANGELOG.md"].map(|name| Path::new(SOURCE).join(name)));
    paths.map(|path| (path.clone(), fs::read_to_string(path).unwrap()))
}

#[test]
fn a_test_names_every_example() {
    let tests = files(&Path::new(SOURCE).join("tests"), "rs");
    let tests: String = tests.iter().map(|path| fs::read_to_string(path).unwrap()).collect();
    for (path, page) in pages() {
        // The one in `make` builds Redox.
        for (head, _) in blocks(&page).filter(|(head, _)| !["", "text", "make"].contains(head)) {
            let is_run =
                head.split_once(' ').is_some_and(|(_, name)| tests.contains(&format!("{name:?}")));
            assert!(is_run, "no test runs ```{head} of {}", path.display());
        }
    }
}

#[test]
fn every_link_leads_somewhere() {
    let anchor = |heading: &str| {
        let heading = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        heading.replace(|it: char| !it.is_alphanumeric() && it != '-' && it != '_', "")
    };
    for (path, page) in pages() {
        let prose: String = page.split("```").step_by(2).collect();
        for link in prose.split("](").skip(1).map(|rest| rest.split_once(')').unwrap().0) {
            let (file, wanted) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { path.clone() } else { path.with_file_name(file) };
            let has =
                |text: String| text.lines().any(|it| it.starts_with('#') && anchor(it) == wanted);
            let is_there =
                target.exists() && (wanted.is_empty() || fs::read_to_string(target).is_ok_and(has));
            assert!(is_there, "{} links to {link}", path.display());
        }
    }
}
