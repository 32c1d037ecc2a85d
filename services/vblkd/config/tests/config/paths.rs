//! Where paths lead, how long they may be, and that no two uses share one.

use std::os::unix::fs::symlink;

use vblk_config::run_dir_of;

use crate::*;

#[test]
fn relative_paths_start_at_the_real_folder_of_the_config() {
    let folder = Folder::new();
    fs::create_dir_all(folder.join("deep/real")).unwrap();
    symlink("deep/real", folder.join("link")).unwrap();
    fs::write(folder.join("link/lab.toml"), "file.x.path = './../x.img'").unwrap();
    let config = Config::load(&folder.join("link/lab.toml"), vblk_kinds::ALL).unwrap();
    assert_eq!(config.path, folder.join("deep/real/lab.toml"));
    assert_eq!(config.run_dir, folder.join("deep/real/.lab.run"));
    assert!(matches!(&config.nodes[0].kind, Kind::File(x) if x.path == folder.join("deep/x.img")));
}

#[test]
fn run_dir_is_found_after_a_bad_edit() {
    let folder = Folder::new();
    for (text, run_dir) in [
        ("run_dir = 'r'\n[dsik.x]", "r"),
        ("[dsik.x]", ".vblk.run"),
        ("x = 'open\nrun_dir = 'r'\n[disk.new", "r"),
        ("[disk.new", ".vblk.run"),
    ] {
        folder.load(text).unwrap_err();
        assert_eq!(run_dir_of(&folder.join("vblk.toml")).unwrap(), folder.join(run_dir));
    }
    folder.load("run_dir = 7").unwrap_err();
    assert_eq!(run_dir_of(&folder.join("vblk.toml")).unwrap_err().line(), Some(1));
}

#[test]
fn path_that_cannot_be_meant_is_refused() {
    refused("[file.x]\npath = ''", 2, &["empty"]);
    refused("[file.x]\npath = '~/x.img'", 2, &["`~` is not expanded"]);
    refused("[file.x]\npath = \"images\\new.img\"", 2, &["control character", "backslash"]);
}

#[test]
fn socket_path_is_at_most_107_bytes_once_absolute() {
    let folder = Folder::new();
    let name = |total: usize| "s".repeat(total - folder.join("").as_os_str().len());
    let words = &["is 108 bytes long", "the limit is 107", "short"];
    for key in ["nbd", "vhost_user"] {
        folder.load(&format!("[disk.x]\non = 'a'\n{key} = '{}'", name(107))).unwrap();
        says(folder.load(&format!("[disk.x]\non = 'a'\n{key} = '{}'", name(108))), Some(3), words);
    }
    says(
        folder.load(&format!("run_dir = '{}'", name(108 - "/control.sock".len()))),
        Some(1),
        words,
    );

    let config = folder.join(&format!("{}.toml", name(108 - "..run/control.sock".len())));
    fs::write(&config, BASE).unwrap();
    says(Config::load(&config, vblk_kinds::ALL), None, &["is 108 bytes long", "set `run_dir`"]);
}

#[test]
fn two_files_cannot_share_a_path_however_it_is_spelled() {
    let folder = Folder::new();
    symlink("x.img", folder.join("dangling")).unwrap();
    symlink(".", folder.join("here")).unwrap();
    let check = |other| {
        let result = folder.load(&format!("[file.x]\npath = 'x.img'\n[file.y]\npath = '{other}'"));
        says(result, Some(4), &["already the `path` of file `x`", "2 | path"]);
    };
    ["x.img", "./x.img", "sub/../x.img", "dangling", "here/x.img"].into_iter().for_each(check);
    fs::write(folder.join("x.img"), "").unwrap();
    fs::hard_link(folder.join("x.img"), folder.join("hard")).unwrap();
    check("hard");
}

#[test]
fn loop_of_links_does_not_hang_the_load() {
    let folder = Folder::new();
    symlink("loop/loop", folder.join("loop")).unwrap();
    folder.load("[file.x]\npath = 'loop'").unwrap();
}

#[test]
fn socket_cannot_take_the_place_of_anything_else() {
    for (path, owner) in [
        ("x.img", "the `path` of file `x`"),
        ("k", "the `key_file` of crypt `c`"),
        ("v", "the `vhost_user` of disk `d`"),
        ("vblk.toml", "the config itself"),
        (".vblk.run", "the run directory"),
        (".vblk.run/control.sock", "the control socket"),
    ] {
        let text = format!(
            "crypt.c = {{ on = 'x', key_file = 'k' }}\n[file.x]\npath = 'x.img'\n\
             [disk.d]\non = 'c'\nvhost_user = 'v'\nnbd = '{path}'"
        );
        refused(&text, 7, &[owner]);
    }
}

#[test]
fn file_cannot_be_a_key_file_or_the_config() {
    refused("[file.x]\npath = 'k'\n[crypt.c]\non = 'x'\nkey_file = 'k'", 5, &["file `x`"]);
    refused("[file.x]\npath = 'vblk.toml'", 2, &["the config itself"]);
}
