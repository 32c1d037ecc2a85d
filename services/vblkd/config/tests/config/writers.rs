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

#[test]
fn slices_share_a_node_unless_they_overlap() {
    let slices = |offset| {
        format!(
            "slice.x = {{ on = 'a', offset = 0, size = '1M' }}\nslice.y = {{ on = 'a', offset = {offset} }}"
        )
    };
    assert_eq!(writers(&slices(1 << 20)), ["x", "y"]);
    refused(&slices((1 << 20) - 512), 2, &["`x` and `y` both write to `a`"]);
    let readers = format!("{}\ndisk.d = {{ on = 'y', read_only = true }}", slices(0));
    assert_eq!(writers(&readers), ["x"]);
}

#[test]
fn cache_is_refused_beside_a_writer() {
    let cache = "cache.c = { on = 's', size = '1M' }\nslice.s.on = 'a'\ndisk.r = { on = 'c', read_only = true }\n";
    accepted(&format!("{cache}disk.w.on = 'c'"));
    accepted(&format!("{cache}disk.w = {{ on = 'a', read_only = true }}"));
    refused(&format!("{cache}disk.w.on = 'a'"), 1, &["would not see what `w` writes to `a`"]);
}

#[test]
fn classifier_may_bypass_only_its_own_function() {
    let disk = "disk.d = { on = ['f', 'a'], classifier = 'd.o' }\n";
    accepted(&format!("{disk}function.f = {{ on = 'a', exec = 'f' }}"));
    refused(&format!("{disk}mirror.f.on = 'a'"), 1, &["both write to `a`"]);
    let other = "function.f = { on = 'b', exec = 'f' }\nfunction.g = { on = 'a', exec = 'f' }";
    refused(&format!("{disk}{other}"), 1, &["both write to `a`"]);
}
