//! Names, `on`, and the order and limits of the graph.

use vblk_config::check_name;

use crate::*;

#[test]
fn example_is_the_whole_stack_and_loading_it_makes_nothing() {
    let folder = Folder::new();
    let config = folder.load_exactly(EXAMPLE).unwrap();
    let describe = |node: &vblk_config::Node| {
        let on: Vec<_> = node.on.iter().map(|&edge| config.edge_name(edge)).collect();
        format!("{} {} {}", node.kind.name(), node.name, on.join("+"))
    };
    assert_eq!(
        config.nodes.iter().map(describe).collect::<Vec<_>>(),
        [
            "file a ",
            "file b ",
            "mirror safe a+b",
            "snap pool safe",
            "crypt secret pool/web",
            "disk web secret"
        ]
    );
    assert!(config.nodes.iter().all(|node| node.writes));
    assert_eq!(config.control_socket(), folder.join("run/control.sock"));
    assert_eq!(fs::read_dir(folder.join("")).unwrap().count(), 1);
}

#[test]
fn children_come_first_and_the_rest_keep_the_order_of_the_file() {
    let config = accepted("[disk.z]\non = ['b']\n[disk.y]\non = 'b'\nread_only = true");
    let names: Vec<_> = config.nodes.iter().map(|node| &*node.name).collect();
    assert_eq!(names, ["a", "b", "z", "y", "ro", "store", "pool"]);
    assert_eq!(config.find("nobody"), None);
}

#[test]
fn pool_exports_what_is_used_whether_listed_or_not() {
    let config = accepted(
        "disk.x.on = 'pool/web@mon'\ndisk.y.on = 'pool/clone'\ndisk.z.on = 'pool/web@mon'",
    );
    let node = |name| &config.nodes[config.find(name).unwrap()];
    assert_eq!(node("pool").exports, ["clone", "web@mon"]);
    assert_eq!(config.edge_name(node("x").on[0]), "pool/web@mon");
    assert_eq!(config.edge_name(node("y").on[0]), "pool/clone");
    assert_eq!(node("a").exports, [""]);
    assert!(node("x").exports.is_empty());
}

#[test]
fn names_are_short_and_plain() {
    assert_eq!(check_name(&"aZ_-09xy".repeat(8)), Ok(()));
    refused(&format!("[disk.{}]", "n".repeat(65)), 1, &["65 bytes", "64"]);
    refused("[disk.'my disk']", 1, &["contains ' '"]);
    refused("[disk.'é']", 1, &["ASCII"]);
    refused("[disk.'']", 1, &["empty"]);
    refused("[snap.x]\non = 'a'\nvolumes = { 'v@1' = '1G' }", 3, &["contains '@'"]);
    refused("[disk.x]\non = 'pool/web@a@b'", 2, &["contains '@'"]);
    refused("[disk.x]\non = 'pool/web@'", 2, &["empty", "pool/VOLUME@SNAPSHOT"]);
    refused("[disk.x]\non = 'pool/../web'", 2, &["contains '.'"]);
}

#[test]
fn names_are_unique_across_kinds_and_router_is_taken() {
    refused("[disk.a]\non = 'b'", 3, &["`a` is used twice", "1 | [disk.a]", "3 | [file.a]"]);
    refused("[disk.router]\non = 'a'", 1, &["`router` is taken"]);
}

#[test]
fn unknown_child_gets_a_suggestion() {
    refused("[disk.x]\non = 'stoer'", 2, &["no node is named \"stoer\"", "did you mean `store`?"]);
    refused("[disk.x]\non = 'web'", 2, &["did you mean `pool/web`?"]);
    refused("[disk.x]\non = 'file.a'", 2, &["did you mean `a`?"]);
    refused("[disk.x]\non = 'zzz'", 2, &["are: a, b, ro, store, pool"]);
}

#[test]
fn only_pools_have_volumes_and_one_must_be_named() {
    refused("[disk.x]\non = 'pool'", 2, &["is a pool", "\"pool/web\""]);
    refused("[disk.x]\non = 'pool@mon'", 2, &["\"pool/web@mon\""]);
    refused("[disk.x]\non = 'a/web'", 2, &["`a` is a file, and only a pool"]);
    refused("[disk.x]\non = 'a@mon'", 2, &["only a pool"]);
}

#[test]
fn nothing_sits_on_a_disk() {
    refused("[disk.x]\non = 'a'\n[disk.y]\non = 'x'", 4, &["nothing sits on a disk", "\"a\""]);
}

#[test]
fn each_kind_has_its_number_of_children() {
    refused("[disk.x]\non = ['a', 'b']", 2, &["one node, not 2"]);
    refused("[snap.x]\non = []", 2, &["one node, not 0"]);
    refused("[file.x]\npath = 'x'\non = 'a'", 3, &["unknown key \"on\""]);
    refused("[mirror.x]\non = []", 2, &["1 to 4 legs, not 0"]);
    refused("[mirror.x]\non = ['a', 'b', 'c', 'd', 'e']", 2, &["not 5"]);
    refused("[mirror.x]\non = [\n'a',\n'a']", 4, &["listed twice"]);
    accepted("[mirror.x]\non = ['a', 'b', 'pool/one', 'pool/two']");
}

#[test]
fn cycle_is_shown_without_the_nodes_that_lead_to_it() {
    let text = "[disk.x]\non = 'm'\n[mirror.m]\non = ['a', 's/v']\n[snap.s]\non = 'm'";
    refused(text, 6, &["cycle: m -> s -> m"]);
    refused("[snap.s]\non = 's/v'", 2, &["cycle: s -> s"]);
}

/// `count` pools, one a line, each on the one before; the first sits on `bottom`.
fn tower(count: usize, bottom: &str) -> String {
    let rest = (1..count).map(|i| format!("snap.s{i}.on = 's{}/v'\n", i - 1));
    format!("snap.s0.on = '{bottom}'\n{}file.a.path = 'a'", rest.collect::<String>())
}

#[test]
fn stack_is_at_most_16_deep() {
    let folder = Folder::new();
    folder.load_exactly(tower(15, "a")).unwrap();
    says(folder.load_exactly(tower(1000, "a")), Some(16), &["`s15`", "deeper than 16"]);
    says(folder.load_exactly(tower(1000, "s999/v")), Some(2), &["s0 -> s999", "... -> s0"]);
}

#[test]
fn config_has_1_to_16384_nodes() {
    let files = |n| (0..n).map(|i| format!("file.f{i:05}.path = 'f{i}'\n")).collect::<String>();
    let folder = Folder::new();
    assert_eq!(folder.load_exactly(files(16_384)).unwrap().nodes.len(), 16_384);
    says(folder.load_exactly(files(16_385)), Some(16_385), &["at most 16384 nodes"]);
    says(folder.load_exactly("# nothing\n"), None, &["no nodes"]);
}
