//! Disks of one pool on several workers. What the workers share is counted, and not timed.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::os::unix::fs::FileExt;

use rustix::fs::{SeekFrom, seek};
use serde_json::json;
use vblk_testkit::{KIB, Load, MIB, Proc, Stack, Vhost, assert_same, assert_says, data_on, noise};

use crate::reload::reload;
use crate::up;

const TWO_DISKS: &str = r#"
workers = 2
file.a = { path = "a.img", size = "96M" }
file.b = { path = "b.img", size = "96M" }
mirror.safe.on = ["a", "b"]
snap.pool = { on = "safe", volumes = { one = "8M", two = "8M" } }
disk.one = { on = "pool/one", vhost_user = "one.vhost" }
disk.two = { on = "pool/two", vhost_user = "two.vhost" }
"#;
const DISKS: [&str; 2] = ["one", "two"];
const PROCESSES: [&str; 3] = ["pool", "safe", "router"];
const SPAN: usize = 4 * MIB;
const CACHE_LINE: usize = 64;

fn connect(stack: &Stack, disk: &str) -> Vhost {
    stack.vhost(&format!("{disk}.vhost"))
}

fn start_loads(stack: &Stack) -> [Load; 2] {
    [0, 1].map(|disk| Load::start(connect(stack, DISKS[disk]), disk as u64, 16, SPAN))
}

fn advance(loads: &[Load]) {
    loads.iter().for_each(|load| load.advance(300));
}

/// The thread of the router that spends most time on some reads of this client's.
fn worker_of(stack: &Stack, client: &mut Vhost) -> Proc {
    let router = stack.proc("router");
    let before = router.activity();
    (0..2000).for_each(|_| drop(client.read(7 * MIB, 4 * KIB).unwrap()));
    let spent = router
        .activity()
        .into_iter()
        .filter_map(|(thread, now)| Some((now.cpu - before.get(&thread)?.cpu, thread)));
    spent.max().unwrap().1
}

fn are_on_one_worker(stack: &Stack, [one, two]: &mut [Vhost; 2]) -> bool {
    worker_of(stack, one) == worker_of(stack, two)
}

#[test]
fn disks_on_two_workers_lose_nothing_to_snapshots_a_resync_and_kills() {
    let mut stack = up(TWO_DISKS);
    let loads = start_loads(&stack);
    stack.set("file.c = { path = 'c.img', size = '96M' }");
    for (round, victim) in PROCESSES.iter().cycle().take(6).enumerate() {
        for disk in DISKS {
            stack.run(&format!("snap create pool/{disk}@round{round}")).ok();
            advance(&loads);
        }
        if round == 2 {
            reload(&stack, "mirror.safe.on = ['a', 'b', 'c']");
            advance(&loads);
        }
        stack.kill(victim);
        advance(&loads);
    }
    stack.wait_for_state("safe", "ok");
    let mut clients = loads.map(|load| load.finish().0);
    assert!(!are_on_one_worker(&stack, &mut clients));
    stack.run("snap check pool").ok();
    stack.down();
    for leg in ["b.img", "c.img"] {
        assert_same(data_on(&stack.read(leg)), data_on(&stack.read("a.img")), leg);
    }
}

#[test]
fn a_new_disk_goes_to_the_idle_worker_and_restarts_nothing() {
    let stack = up(&TWO_DISKS.replace("disk.two", "# disk.two"));
    let pids = || PROCESSES.map(|node| stack.pid(node));
    let before = pids();
    reload(&stack, "disk.two = { on = 'pool/two', vhost_user = 'two.vhost' }");
    assert!(!are_on_one_worker(&stack, &mut DISKS.map(|disk| connect(&stack, disk))));
    assert_eq!(pids(), before);

    stack.set("workers = 1");
    assert_says(&stack.run("reload").fails(1), &["`workers` cannot change"]);
}

#[test]
fn a_leg_that_only_one_worker_can_reach_gathers_the_disks_and_cuts_no_client_off() {
    let stack = up(TWO_DISKS);
    let loads = start_loads(&stack);
    advance(&loads);
    stack
        .set("file.c = { path = 'c.img', size = '97M' }\nslice.part = { on = 'c', offset = '1M' }");
    let changes = reload(&stack, "mirror.safe.on = ['a', 'b', 'part']");
    assert_eq!(changes["removed"], json!([]));
    advance(&loads);
    stack.wait_for_state("safe", "ok");
    advance(&loads);
    assert!(are_on_one_worker(&stack, &mut loads.map(|load| load.finish().0)));
    assert_eq!((stack.restarts("router"), &stack.node("safe")["state"]), (1, &json!("ok")));
}

#[test]
fn a_weight_restarts_nothing_and_gathers_the_disks_with_the_next_router() {
    let stack = up(TWO_DISKS);
    let (loads, before) = (start_loads(&stack), PROCESSES.map(|node| stack.pid(node)));
    let changes = reload(&stack, "disk.one.weight = 300");
    assert_says(&changes["notes"][0].to_string(), &["disk \\\"one", "another worker"]);
    for command in ["create three --pool pool --size 1M --set weight=5", "set three weight=7"] {
        assert_says(&stack.run(&format!("disk {command}")).ok(), &["vblk restart router"]);
    }
    advance(&loads);
    assert_eq!(PROCESSES.map(|node| stack.pid(node)), before);

    stack.run("restart router").ok();
    advance(&loads);
    assert!(are_on_one_worker(&stack, &mut loads.map(|load| load.finish().0)));
}

/// A cache line of shared memory: what that memory is, and where in it the line is.
type Line = (String, usize);

/// The lines that are not zeros, of all memory that a request may write besides its data.
fn shared_lines(supervisor: Proc, router: Proc) -> BTreeMap<Line, Vec<u8>> {
    let mut lines = BTreeMap::new();
    let mut add = |name: &str, start: usize, bytes: &[u8]| {
        let all = (start..).step_by(CACHE_LINE).zip(bytes.chunks(CACHE_LINE));
        let used = all.filter(|(_, line)| line.iter().any(|byte| *byte != 0));
        lines.extend(used.map(|(at, line)| ((name.to_string(), at), line.to_vec())));
    };
    for (handle, target) in supervisor.handles() {
        let Some(name) =
            ["counters", "sums"].into_iter().find(|it| target.contains(&format!("vblk-{it}")))
        else {
            continue;
        };
        // Most of these are holes.
        let (memory, mut at) = (File::open(supervisor.path(&format!("fd/{handle}"))).unwrap(), 0);
        while let Ok(start) = seek(&memory, SeekFrom::Data(at)) {
            at = seek(&memory, SeekFrom::Hole(start)).unwrap();
            let mut bytes = vec![0; (at - start).try_into().unwrap()];
            memory.read_exact_at(&mut bytes, start).unwrap();
            add(name, start.try_into().unwrap(), &bytes);
        }
    }
    for name in ["vblk-ring", "pulse"] {
        for (number, bytes) in router.contents(name).iter().enumerate() {
            add(&format!("{name} {number}"), 0, bytes);
        }
    }
    lines
}

/// The volumes are filled one after the other, and the load keeps away from where they meet. A line
/// of sums covers 64 KiB of the mirror, so clusters that are neighbours there can share one.
#[test]
fn warm_requests_on_two_workers_wake_nobody_else_and_change_no_line_in_common() {
    let mut stack = up(TWO_DISKS);
    let supervisor = Proc(stack.supervisor().pid());
    let mut clients = DISKS.map(|disk| connect(&stack, disk));
    clients.iter_mut().for_each(|client| client.write(0, &noise(1, 8 * MIB)).unwrap());
    let workers = clients.each_mut().map(|client| worker_of(&stack, client));
    assert_ne!(workers[0], workers[1]);
    let [pool, mirror, router] = PROCESSES.map(|node| stack.proc(node));

    let mut seed = 1;
    let mut changed = [BTreeSet::<Line>::new(), BTreeSet::new()];
    for (disk, client) in clients.iter_mut().enumerate() {
        let others = || {
            let woken = [(pool, pool), (mirror, mirror), (router, workers[1 - disk])];
            woken.map(|(process, thread)| process.activity()[&thread].switches)
        };
        // The mirror takes its write leases back now and then, which spoils a try.
        let is_undisturbed = (0..20).any(|_| {
            seed += 1;
            let (others_before, before) = (others(), shared_lines(supervisor, router));
            for (offset, block) in
                (2 * MIB..).step_by(4 * KIB).zip(noise(seed, 4000 * KIB).chunks(4 * KIB))
            {
                client.write(offset, block).unwrap();
                assert_same(&client.read(offset, 4 * KIB).unwrap(), block, "a block");
            }
            let after = shared_lines(supervisor, router).into_iter();
            changed[disk] = after
                .filter(|(line, bytes)| before.get(line) != Some(bytes))
                .map(|(line, _)| line)
                .collect();
            others() == others_before
        });
        assert!(is_undisturbed, "2,000 requests always wake a function or the other worker");
        for name in ["counters", "sums", "pulse"] {
            assert!(
                changed[disk].iter().any(|(it, _)| it.starts_with(name)),
                "no {name} were seen"
            );
        }
    }
    assert_eq!(Vec::from_iter(changed[0].intersection(&changed[1])), [] as [&Line; 0]);
}
