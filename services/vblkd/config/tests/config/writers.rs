//! Who writes, and that no export has two writers.

use crate::*;

/// The nodes of `text` that write.
fn writers(text: &str) -> Vec<String> {
    let nodes = accepted(text).nodes.into_iter();
    let base = ["a", "b", "store", "pool"];
    nodes.filter(|node| node.writes && !base.contains(&&*node.name)).map(|node| node.name).collect()
}

#[test]
fn nothing_above_a_read_only_file_or_a_snapshot_writes() {
    for child in ["ro", "pool/web@mon"] {
        let text = format!(
            "mirror.m.on = ['a', '{child}']\ncrypt.c = {{ on = 's/v', key_file = 'k' }}\n\
             disk.d.on = 'c'\n[snap.s]\non = 'm'"
        );
        assert_eq!(writers(&text), [""; 0]);
    }
}

#[test]
fn mirror_and_pool_write_even_below_readers() {
    let text =
        "mirror.m.on = ['a', 'b']\ndisk.d = { on = 's/v', read_only = true }\n[snap.s]\non = 'm'";
    assert_eq!(writers(text), ["m", "s"]);
}

#[test]
fn crypt_writes_unless_all_of_its_parents_only_read() {
    let crypts = "crypt.c = { on = 'a', key_file = 'k' }\ncrypt.d = { on = 'c', key_file = 'k' }";
    let reader = "disk.r = { on = 'd', read_only = true }";
    assert_eq!(writers(crypts), ["c", "d"]);
    assert_eq!(writers(&format!("{crypts}\n{reader}")), [""; 0]);
    assert_eq!(writers(&format!("{crypts}\n{reader}\ndisk.w.on = 'd'")), ["c", "d", "w"]);
}

#[test]
fn two_writers_are_refused_with_both_lines() {
    let words = ["`x` and `y` both write to `pool/web`", "2 | on = 'pool/web'", "4 | on = ['a'"];
    refused("[disk.x]\non = 'pool/web'\n[mirror.y]\non = ['a', 'pool/web']", 4, &words);
}

#[test]
fn readers_and_other_volumes_may_sit_beside_a_writer() {
    let text = "disk.w.on = 'pool/web'\ndisk.other.on = 'pool/db'\ndisk.old.on = 'pool/web@mon'\n\
                disk.r = { on = 'pool/web', read_only = true }";
    assert_eq!(writers(text), ["w", "other"]);
}
