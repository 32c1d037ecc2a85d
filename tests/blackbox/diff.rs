//! `snap diff`.

use serde_json::{Value, json};
use vblk_testkit::{KIB, MIB, Stack, assert_same, assert_says, noise};

use crate::clone::load;
use crate::{CRYPT, SNAP, fill, small, started};

fn diff(stack: &Stack, names: &str) -> Vec<(usize, usize)> {
    let ranges: Vec<Value> =
        serde_json::from_str(&stack.run(&format!("snap diff {names}")).ok()).unwrap();
    let number = |value: &Value| usize::try_from(value.as_u64().unwrap()).unwrap();
    ranges.iter().map(|range| (number(&range["offset"]), number(&range["length"]))).collect()
}

#[test]
fn it_lists_the_clusters_that_were_written_or_discarded_and_no_others() {
    let mut stack = started(small(&[SNAP]));
    fill(&stack, 1);
    stack.run("snap create pool/web@a").ok();
    assert_eq!(stack.run("snap diff pool/web@a pool/web --json").ok(), "[]\n");
    // A deeper map, which ends inside a cluster.
    let size = (1 << 40) + 512;
    stack.set(&format!("snap.pool.volumes.web = {size}"));
    stack.restart();
    let mut nbd = stack.nbd("web.nbd");
    nbd.write(64 * KIB - 512, &[1; 1024]).unwrap();
    nbd.trim(MIB, 64 * KIB).unwrap();
    nbd.write(size - 512, &[1; 512]).unwrap();
    let changed = [(0, 128 * KIB), (MIB, 64 * KIB), (size - 512, 512)];
    assert_eq!(diff(&stack, "pool/web@a pool/web"), changed);
    assert_eq!(diff(&stack, "pool/web pool/web@a"), changed);
    stack.run("snap clone pool/web@a pool/copy").ok();
    assert_eq!(diff(&stack, "pool/copy pool/web"), changed);
}

#[test]
fn copying_its_ranges_turns_one_snapshot_of_a_busy_volume_into_the_next() {
    let mut stack = started(small(&[SNAP, "file.a.size = '128M'\nsnap.pool.cluster_size = '4K'"]));
    let (load, mut diffs) = (load(&stack, "web.vhost"), Vec::new());
    stack.run("snap create pool/web@0").ok();
    for next in 1..4 {
        load.advance(50);
        stack.run(&format!("snap create pool/web@{next}")).ok();
        diffs.push(diff(&stack, &format!("pool/web@{} pool/web@{next}", next - 1)));
    }
    drop(load.finish());
    (0..4).for_each(|n| stack.set(&format!("disk.s{n} = {{ on = 'pool/web@{n}', nbd = 's{n}' }}")));
    stack.restart();
    let mut backup = stack.nbd("s0").read_all().unwrap();
    for (next, ranges) in (1..).zip(diffs) {
        let mut snapshot = stack.nbd(&format!("s{next}"));
        assert!(!ranges.is_empty());
        for (offset, len) in ranges {
            backup[offset..][..len].copy_from_slice(&snapshot.read(offset, len).unwrap());
        }
        assert_same(&backup, &snapshot.read_all().unwrap(), "the backup");
    }
}

#[test]
fn a_long_one_comes_in_pages_that_the_command_joins() {
    const CLUSTER: usize = 4 * KIB;
    let keys = "file.a.size = '64M'\nsnap.pool = { cluster_size = '4K', volumes.web = '1G' }";
    let stack = started(small(&[SNAP, keys]));
    stack.run("snap create pool/web@empty").ok();
    // One of these lies across each border between leaves, and so between pages.
    let ranges: Vec<_> = (1..4500).map(|n| ((n * 6 - 1) * CLUSTER, 2 * CLUSTER)).collect();
    let mut nbd = stack.nbd("web.nbd");
    ranges.iter().for_each(|(at, len)| nbd.write(*at, &vec![1; *len]).unwrap());
    let params = json!({"from": "pool/web@empty", "to": "pool/web"});
    let page = stack.call("snap.diff", params).unwrap();
    assert!(page["next"].is_u64());
    assert_eq!(page["ranges"].as_array().unwrap().last().unwrap()["length"], CLUSTER);
    assert_eq!(diff(&stack, "pool/web@empty pool/web"), ranges);
}

#[test]
fn with_a_disk_its_ranges_are_that_disks_through_slices_crypt_growth_and_a_new_key() {
    let layers = "snap.pool.volumes.web = '6M'\nslice.part = { on = 'pool/web', offset = 1536 }\n\
                  crypt.secret = { on = 'part', format = 'luks1' }\ndisk.web.block_size = 4096";
    let mut stack = started(small(&[SNAP, CRYPT, layers]));
    let mut backup = stack.nbd("web.nbd").read_all().unwrap();
    let mut catch_up = |stack: &Stack, from: &str| {
        let (ranges, mut disk) =
            (diff(stack, &format!("pool/web@{from} pool/web --disk web")), stack.nbd("web.nbd"));
        backup.resize(disk.size(), 0);
        for &(offset, len) in &ranges {
            backup[offset..][..len].copy_from_slice(&disk.read(offset, len).unwrap());
        }
        assert_same(&backup, &disk.read_all().unwrap(), from);
        ranges
    };
    stack.run("snap create pool/web@a").ok();
    let mut nbd = stack.nbd("web.nbd");
    let size = nbd.size();
    for offset in [0, MIB + 8 * KIB, size - 4 * KIB] {
        nbd.write(offset, &noise(1, 4 * KIB)).unwrap();
    }
    drop(nbd);
    let ranges = catch_up(&stack, "a");
    assert_eq!(ranges[..2], [(0, 64 * KIB), (MIB - 4 * KIB, 68 * KIB)]);

    stack.run("snap create pool/web@b").ok();
    crate::reload::reload(&stack, "snap.pool.volumes.web = '7M'");
    assert_eq!(catch_up(&stack, "b"), [(size, MIB)]);

    stack.run("snap create pool/web@c").ok();
    stack.down();
    stack.run("format secret --yes").ok();
    stack.up();
    assert_eq!(catch_up(&stack, "c"), [(0, size + MIB)]);
    let elsewhere = stack.run("snap diff pool/web@a pool/web@b --disk web");
    assert_says(&elsewhere.fails(2), &["disk web is on pool/web, not on pool/web@b"]);
}
