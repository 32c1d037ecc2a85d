//! The virtual NVMe controller over vfio-user, under a mock driver. `tests/hostile/nvme.rs` has
//! the drivers that get it wrong.

use std::thread::sleep;
use std::time::Duration;

use vblk_testkit::nvme_host::{CC, CSTS, Command, ENABLED, Host};
use vblk_testkit::vfio_user::{BAR, CONFIG};
use vblk_testkit::{KIB, MIB, Signal, Stack, assert_same, noise, wait_until};

use crate::{CRYPT, SNAP, small, started};

const VFIO: &str = "disk.web.vfio_user = 'web.vfio'";
const WRITE: u8 = 1;
const READ: u8 = 2;

fn attach(stack: &Stack) -> Host {
    let mut host = Host::connect(&stack.path("web.vfio"));
    host.create(1, [256; 2]);
    host
}

fn up(changes: &[&str]) -> (Stack, Host) {
    let stack = started(small(&[changes, &[VFIO]].concat()));
    let host = attach(&stack);
    (stack, host)
}

fn set_feature(host: &mut Host, feature: u32, value: u32) {
    assert_eq!(host.status(0, Command::new(0x09, 0, &[feature, value])), 0);
}

fn bytes(words: impl IntoIterator<Item = u64>) -> Vec<u8> {
    words.into_iter().flat_map(u64::to_le_bytes).collect()
}

#[test]
fn the_largest_transfer_works_with_an_offset_first_page_and_chained_lists() {
    let ((stack, mut host), data) = (up(&[CRYPT]), noise(1, MIB));
    let (area, lists) = (host.pages(MIB + 4096), host.pages(12 * KIB));
    // Backwards, so that no two pages join.
    let pages: Vec<_> = (0..=256).rev().map(|page| area + page * 4096).collect();
    let shifted = [&[0; 512][..], &data].concat();
    pages.iter().zip(shifted.chunks(4096)).for_each(|(page, part)| host.put(*page, part));
    host.put(lists + 4072, &bytes([pages[1], pages[2], lists + 8192]));
    host.put(lists + 8192, &bytes(pages[3..].iter().copied()));
    let write = Command::new(WRITE, 1, &[8, 0, 2047]).prps(pages[0] + 512, lists + 4072);
    assert_eq!(host.status(1, write), 0);
    assert_same(&stack.nbd("web.nbd").read(4096, MIB).unwrap(), &data, "by PRP entries");

    // An SGL of two segments, cut inside sectors.
    let to = host.pages(MIB);
    host.put(lists, &bytes([to, 1, to + 1, 700, lists + 64, 0x30 << 56 | 32]));
    host.put(lists + 64, &bytes([to + 701, 0, to + 701, MIB as u64 - 701]));
    let sgl = [lists, 0x20 << 56 | 48];
    assert_eq!(host.status(1, Command::new(READ, 1, &[8, 0, 2047]).sgl(sgl)), 0);
    assert_same(&host.get(to, MIB), &data, "by an SGL");
    let compare = Command::new(0x05, 1, &[8, 0, 2047]).sgl(sgl);
    assert_eq!(host.status(1, compare), 0);
    host.put(to + MIB as u64 - 1, &[!data[MIB - 1]]);
    assert_eq!(host.status(1, compare), 0x285);
}

#[test]
fn zeroing_and_deallocating_are_exact_and_a_read_only_disk_takes_neither() {
    let (mut stack, mut host) = up(&[SNAP]);
    let (mut expected, ranges) = (noise(1, MIB), host.pages(4096));
    stack.nbd("web.nbd").write(0, &expected).unwrap();
    host.put(ranges, &bytes([128 << 32, 256, 0, 0, 256 << 32, 1024]));
    let changes = |ranges| {
        [
            Command::new(0x08, 1, &[1, 0, 2]),
            Command::new(0x08, 1, &[9, 0, 1 << 25]),
            Command::new(0x09, 1, &[2, 4]).prps(ranges, 0),
        ]
    };
    assert_eq!(changes(ranges).map(|command| host.status(1, command)), [0; 3]);
    for it in [1..4, 9..10, 256..384, 1024..1280] {
        expected[it.start * 512..it.end * 512].fill(0);
    }
    assert_same(&stack.nbd("web.nbd").read(0, MIB).unwrap(), &expected, "the disk");
    assert_eq!(crate::snap::pool(&stack)["volumes"][0]["mapped"], MIB - 192 * KIB);

    stack.set("disk.web.read_only = true");
    stack.restart();
    let mut host = attach(&stack);
    assert_eq!(changes(ranges).map(|command| host.status(1, command)), [0x20; 3]);
    assert_eq!(host.fetch(Command::new(0x06, 1, &[0]))[99], 1);
}

#[test]
fn fua_a_cache_that_is_off_and_a_shutdown_each_flush() {
    let (stack, mut host) = up(&[CRYPT]);
    let page = host.pages(4096);
    let write = |flags| Command::new(WRITE, 1, &[0, 0, flags]).prps(page, 0);
    // crypt is called for each write and for each flush.
    let mut before = stack.calls("secret");
    let mut calls =
        || stack.calls("secret") - std::mem::replace(&mut before, stack.calls("secret"));
    assert_eq!((host.status(1, write(0)), calls()), (0, 1));
    assert_eq!((host.status(1, write(1 << 30)), calls()), (0, 2));
    set_feature(&mut host, 6, 0);
    assert_eq!((host.status(1, write(0)), calls()), (0, 2));
    host.vmm.write(BAR, CC, ENABLED | 1 << 14);
    wait_until("the shutdown", || host.vmm.read(BAR, CSTS) == 1 | 2 << 2);
    assert_eq!(calls(), 1);
}

#[test]
fn ids_outlast_a_restart_differ_between_stacks_and_can_be_set() {
    let ids = |stack: &Stack| {
        let mut host = attach(stack);
        let (controller, namespace) =
            (host.fetch(Command::new(0x06, 0, &[1])), host.fetch(Command::new(0x06, 1, &[0])));
        assert_eq!(host.fetch(Command::new(0x06, 1, &[3]))[4..20], namespace[104..120]);
        assert_eq!(namespace[46..48], [0, 0], "a file has no boundary");
        (controller[4..24].to_vec(), controller[768..1024].to_vec(), namespace[104..120].to_vec())
    };
    let [mut stack, other] = [(); 2].map(|()| started(small(&[VFIO])));
    let first = ids(&stack);
    stack.restart();
    assert_eq!(ids(&stack), first);
    assert!(ids(&other).1 != first.1 && ids(&other).2 != first.2);
    stack.set("disk.web = { serial = 'mine', uuid = '01020304-0506-0708-090a-0b0c0d0e0f10' }");
    stack.restart();
    let (serial, _, uuid) = ids(&stack);
    assert_eq!((&serial[..], uuid), (&b"mine                "[..], (1..=16).collect()));
}

#[test]
fn a_reset_waits_for_requests_and_leaves_the_old_queues_and_doorbells_alone() {
    let (stack, mut host) = up(&[CRYPT]);
    for whole_function in [false, true] {
        host.use_shadow();
        let (page, calls, crypt) = (host.pages(4096), stack.calls("secret"), stack.proc("secret"));
        crypt.signal(Signal::STOP);
        (0..20)
            .for_each(|block| _ = host.submit(1, Command::new(WRITE, 1, &[block]).prps(page, 0)));
        wait_until("them to be taken", || stack.calls("secret") == calls + 20);
        if whole_function {
            host.vmm.send(13, 0, &[], &[]);
        } else {
            host.vmm.write(BAR, CC, 0);
            assert_eq!(host.vmm.read(BAR, CSTS), 1, "it is not over yet");
        }
        sleep(Duration::from_millis(100));
        let places = [host.shadow.unwrap(), host.shadow.unwrap() + 4096, host.pairs[1].completions];
        places.iter().for_each(|place| host.put(*place, &[0xee; 4096]));
        crypt.signal(Signal::CONT);
        if whole_function {
            host.vmm.reply().unwrap();
            assert_eq!([host.vmm.read(BAR, CSTS), host.vmm.read(CONFIG, 4) & 0xffff], [0, 0]);
            host.vmm.write(CONFIG, 4, 6);
        }
        host.disable();
        host.enable();
        host.create(1, [256; 2]);
        assert_eq!(host.status(1, Command::new(READ, 1, &[]).prps(page, 0)), 0);
        assert!(places.iter().all(|place| host.get(*place, 4096) == [0xee; 4096]));
    }
}

#[test]
fn deleting_a_queue_aborting_and_unmapping_have_the_host_repeat_writes_that_wait_for_space() {
    const PATH_ERROR: u16 = 0x300;
    let (stack, mut host) = up(&[SNAP, "file.a.size = '8M'"]);
    let mut nbd = stack.nbd("web.nbd");
    let filler = std::thread::spawn(move || nbd.write(0, &noise(1, 8 * MIB)));
    stack.wait_for_state("pool", "full");
    let write = Command::new(WRITE, 1, &[30_000]).prps(host.pages(4096), 0);
    let begin = |host: &mut Host| {
        let (calls, id) = (stack.calls("pool"), host.submit(1, write));
        wait_until("it to be taken", || stack.calls("pool") > calls);
        id
    };
    let id = begin(&mut host);
    assert_eq!(host.status(0, Command::new(0x08, 0, &[u32::from(id) << 16 | 1])), 0);
    assert_eq!(host.take(1).status, PATH_ERROR);

    begin(&mut host);
    host.vmm.unmap().unwrap();
    assert!(
        !stack.proc("router").shared_memory().iter().any(|(name, _)| name.contains("memfd:ram"))
    );
    host.vmm.map().unwrap();
    assert_eq!(host.take(1).status, PATH_ERROR);

    begin(&mut host);
    assert_eq!(host.status(0, Command::new(0x00, 0, &[1])), 0);
    assert_eq!(host.peek(1, 0).map(|it| it.status), Some(PATH_ERROR));
    assert!(!filler.is_finished());
}

#[test]
fn an_event_is_reported_once_until_its_log_is_read_and_a_request_can_be_aborted() {
    let (_stack, mut host) = up(&[]);
    let requests = [(); 3].map(|()| host.submit(0, Command::new(0x0c, 0, &[])));
    set_feature(&mut host, 0x0b, 2);
    let overheat = |host: &mut Host| [400, 200].map(|kelvin| set_feature(host, 4, kelvin));
    for request in &requests[..2] {
        overheat(&mut host);
        let event = host.take(0);
        assert_eq!((event.id, event.result), (*request, 0x02_01_01));
        overheat(&mut host);
        assert_eq!(host.fetch(Command::new(0x02, !0, &[127 << 16 | 2]))[0], 2);
    }
    let abort = host.submit(0, Command::new(0x08, 0, &[u32::from(requests[2]) << 16]));
    let ended = [(); 2].map(|()| host.take(0)).map(|it| (it.id, it.status, it.result));
    assert_eq!(ended, [(requests[2], 0x07, 0), (abort, 0, 0)]);
}

#[test]
fn a_busy_guest_is_polled_and_an_idle_one_lets_the_router_sleep() {
    let (stack, mut host) = up(&[]);
    host.use_shadow();
    let read = Command::new(READ, 1, &[]).prps(host.pages(4096), 0);
    (0..200).for_each(|_| _ = host.submit(1, read));
    // A router that has run dry asks for a doorbell, and on a busy machine it can do so often.
    wait_until("under 1,000 of 40,000 doorbells to trap", || {
        let before = host.traps;
        for _ in 0..20_000 {
            assert_eq!(host.take(1).status, 0);
            host.submit(1, read);
        }
        host.traps - before < 1000
    });
    (0..200).for_each(|_| _ = host.take(1));

    let router = stack.proc("router");
    wait_until("the router to sleep", || {
        let before = router.activity();
        sleep(Duration::from_secs(1));
        router.activity().get(&router) == before.get(&router)
    });
    let traps = host.traps;
    assert_eq!((host.status(1, read), host.traps), (0, traps + 1));
}

#[test]
fn interrupts_are_coalesced_when_asked_and_none_is_lost() {
    let (_stack, mut host) = up(&[]);
    let read = Command::new(READ, 1, &[]).prps(host.pages(4096), 0);
    let interrupts = |host: &mut Host, commands| {
        (0..commands).for_each(|_| assert_eq!(host.status(1, read), 0));
        // By its answer, the turn that ended the last command is over.
        host.vmm.read(BAR, CSTS);
        host.vmm.interrupts(1)
    };
    assert_eq!(interrupts(&mut host, 100), 100);
    // Ten completions, or 25.5 ms.
    set_feature(&mut host, 8, 255 << 8 | 9);
    assert_eq!(interrupts(&mut host, 1), 1);
    assert!((10..100).contains(&interrupts(&mut host, 100)));
    set_feature(&mut host, 9, 1 << 16 | 1);
    assert!(interrupts(&mut host, 100) >= 100);
}
