//! `snap check`.

use serde_json::Value;
use vblk_function::store::Block;
use vblk_testkit::{KIB, MIB, Stack, assert_says};
use zerocopy::FromBytes;

use crate::clone::load;
use crate::snap::{blocks, pool};
use crate::{SNAP, fill, small, started, used};

#[track_caller]
pub fn assert_sound(stack: &Stack) {
    assert_eq!(stack.run("snap check pool").ok(), "pool \"pool\" is sound\n");
}

#[track_caller]
fn assert_damaged(stack: &Stack, phrases: &[&str]) {
    let outcome = stack.run("snap check pool");
    assert_says(&outcome.stdout, phrases);
    assert_says(&outcome.fails(1), &["pool \"pool\" is damaged"]);
}

fn block_at(stack: &Stack, at: usize) -> Block {
    Block::read_from_bytes(&stack.read_at("a.img", at, 4 * KIB)).unwrap()
}

/// The newest block of a kind that suits.
fn find(stack: &Stack, magic: &[u8], suits: impl Fn(&Block) -> bool) -> usize {
    let suitable = blocks(stack, magic).into_iter().filter(|at| suits(&block_at(stack, *at)));
    suitable.max_by_key(|at| block_at(stack, *at).generation.get()).unwrap()
}

/// Of a volume that [`fill`] has written.
fn leaf(stack: &Stack) -> usize {
    find(stack, b"vblknode", |block| block.words[31] != 0)
}

/// A cluster that [`fill`] has given to data. In a small pool the first ones go to nodes.
const DATA: usize = 60;

fn counts(stack: &Stack) -> usize {
    find(stack, b"vblkspac", |block| block.words[DATA] != 0)
}

#[test]
fn it_finds_nothing_while_the_pool_changes_under_it() {
    let keys = "file.a.size = '256M'\nsnap.pool = { cluster_size = '4K', volumes.web = '1T' }";
    let stack = started(small(&[SNAP, keys]));
    // Enough nodes for a check to last through several checkpoints.
    let mut nbd = stack.nbd("web.nbd");
    (1..3000).for_each(|index| nbd.write(index * 300 * MIB, &[1; 512]).unwrap());
    let load = load(&stack, "web.vhost");
    std::thread::scope(|scope| {
        let commands = scope.spawn(|| {
            for round in 0..8 {
                stack.run(&format!("snap create pool/web@{round}")).ok();
                (1..200)
                    .for_each(|at| nbd.write((at * 15 - round) * 300 * MIB, &[2; 512]).unwrap());
                stack.run(&format!("snap delete pool/web@{round}")).ok();
            }
        });
        while !commands.is_finished() {
            assert_sound(&stack);
        }
    });
    load.finish();
    assert_sound(&stack);
}

#[test]
fn it_reads_more_maps_side_by_side_than_it_keeps_in_memory() {
    let stack = started(small(&[SNAP, "snap.pool.cluster_size = '4K'"]));
    let mut nbd = stack.nbd("web.nbd");
    for round in 0..1100 {
        nbd.write(round % 504 * 4 * KIB, &[1; 512]).unwrap();
        let params = serde_json::json!({"snapshots": [format!("pool/web@{round}")]});
        stack.call("snap.create", params).unwrap();
    }
    assert_sound(&stack);
    // Its root and its leaf. Each of its clusters is in a neighbour too.
    assert_eq!(pool(&stack)["volumes"][700]["exclusive"], 8 * KIB);
}

#[test]
fn it_names_rot_with_the_stack_down_and_behind_the_cache_of_a_running_one() {
    for (place, phrases) in [
        (leaf as fn(&Stack) -> usize, ["pool/web, from byte 0", "node at byte"]),
        (counts, ["counts at byte", "is bad"]),
    ] {
        let mut stack = used(small(&[SNAP]));
        stack.unchanged_by(|| assert_sound(&stack));
        let at = place(&stack);
        stack.up();
        fill(&stack, 2);
        stack.write_at("a.img", at + 100, b"rot");
        assert_damaged(&stack, &phrases);
        assert_eq!(stack.node("pool")["state"], "degraded");
        stack.down();
        stack.unchanged_by(|| assert_damaged(&stack, &[&at.to_string()]));
        let found: Value = stack.run("snap check pool --json").stdout.parse().unwrap();
        assert_eq!(found["problems"].as_array().unwrap().len(), 1);
    }
}

#[test]
fn it_names_what_is_wrong_under_a_right_checksum() {
    type Case = (fn(&Stack) -> usize, fn(&mut Block), &'static [&'static str]);
    let cases: [Case; 5] = [
        (
            counts,
            |it| it.words[DATA] += 1,
            &["pool/web: the cluster at", "count of 2 instead of 1"],
        ),
        (counts, |it| it.words[DATA].set(0), &["does not add up"]),
        (leaf, |it| it.words[9].set(0), &["count of 1, but nothing refers to it"]),
        (leaf, |it| it.words[9] = it.words[8], &["count of 1 instead of 2", "nothing refers"]),
        (leaf, |it| it.words[9].set(u64::MAX), &["pool/web, from byte 589824", "outside"]),
    ];
    for (place, change, phrases) in cases {
        let stack = used(small(&[SNAP]));
        let at = place(&stack);
        let mut block = block_at(&stack, at);
        change(&mut block);
        stack.write_at("a.img", at, block.sealed());
        assert_damaged(&stack, phrases);
    }
}
