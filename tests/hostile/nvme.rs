//! A driver that gets the virtual NVMe controller wrong is told the status that the specification
//! names, and no other disk notices.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use vblk_testkit::nvme_host::{CC, CSTS, Command, ENABLED, Host, RAM_BYTES};
use vblk_testkit::vfio_user::{BAR, CONFIG, RAM};
use vblk_testkit::{KIB, MIB, assert_same, noise, wait_until};

use crate::{beside_a_load, shared_pool};

const WRITE: u8 = 1;
const READ: u8 = 2;
const BLOCKS: u32 = 16 << 11;
const OUTSIDE: u64 = RAM + RAM_BYTES as u64;

/// Afterwards the disk is as it was, and serves the next client.
fn with_a_host(attack: impl FnOnce(&mut Host)) {
    let mut stack = shared_pool();
    stack.set("disk.bad = { vfio_user = 'bad.vfio', queues = 3 }");
    stack.up();
    stack.nbd("bad.nbd").write(0, &noise(1, MIB)).unwrap();
    beside_a_load(&stack, || attack(&mut Host::connect(&stack.path("bad.vfio"))));
    let mut host = Host::connect(&stack.path("bad.vfio"));
    host.create(1, [8; 2]);
    let page = host.pages(4096);
    assert_eq!(host.status(1, Command::new(READ, 1, &[0, 0, 7]).prps(page, 0)), 0);
    assert_same(&host.get(page, 4096), &noise(1, MIB)[..4096], "the disk");
    assert_same(&stack.nbd("bad.nbd").read(0, MIB).unwrap(), &noise(1, MIB), "the disk");
}

#[track_caller]
fn assert_statuses(host: &mut Host, queue: usize, cases: &[(Command, u16, &str)]) {
    for (command, status, what) in cases {
        assert_eq!(
            format!("{:#x}", host.status(queue, *command)),
            format!("{status:#x}"),
            "{what}"
        );
    }
}

pub fn wrong_queues() {
    with_a_host(|host| {
        host.create(1, [8; 2]);
        let page = host.pages(4096);
        let make = |opcode, id: u32, last: u32, rest| {
            Command::new(opcode, 0, &[last << 16 | id, rest]).prps(page, 0)
        };
        let (submissions, completions) = (0x01, 0x05);
        assert_statuses(
            host,
            0,
            &[
                (make(completions, 0, 7, 1), 0x101, "the admin queue's id"),
                (make(completions, 1, 7, 1), 0x101, "an id that is taken"),
                (make(completions, 4, 7, 1), 0x101, "an id past the last"),
                (make(completions, 0xffff, 7, 1), 0x101, "the highest id"),
                (make(completions, 2, 0, 1), 0x102, "one entry"),
                (make(completions, 2, 4096, 1), 0x102, "too many entries"),
                (make(completions, 2, 0xffff, 1), 0x102, "the most entries"),
                (make(completions, 2, 7, 4 << 16 | 3), 0x108, "no such vector"),
                (make(completions, 2, 7, 0), 0x002, "not contiguous"),
                (make(completions, 2, 7, 1).prps(page + 64, 0), 0x013, "not at a page"),
                (
                    make(completions, 2, 4095, 1).prps(OUTSIDE - 4096, 0),
                    0x002,
                    "past the end of RAM",
                ),
                (make(submissions, 0, 7, 1 << 16 | 1), 0x101, "the admin queue's id"),
                (make(submissions, 1, 7, 1 << 16 | 1), 0x101, "an id that is taken"),
                (make(submissions, 2, 0, 1 << 16 | 1), 0x102, "one entry"),
                (make(submissions, 2, 7, 2 << 16 | 1), 0x100, "no such completion queue"),
                (make(submissions, 2, 7, 1), 0x101, "the admin completion queue"),
                (make(submissions, 2, 7, 0xffff << 16 | 1), 0x101, "one that cannot exist"),
                (Command::new(0x00, 0, &[0]), 0x101, "deleting the admin queue"),
                (Command::new(0x00, 0, &[2]), 0x101, "deleting what is not there"),
                (Command::new(0x04, 0, &[0]), 0x101, "deleting the admin queue"),
                (Command::new(0x04, 0, &[1]), 0x10c, "deleting what is in use"),
                (Command::new(0x09, 0, &[7, 0]), 0x00c, "asking for queues too late"),
                (
                    Command::new(0x7c, 0, &[]).prps(page, OUTSIDE),
                    0x002,
                    "shadow doorbells outside RAM",
                ),
                (Command::new(0x00, 0, &[1]), 0, "deleting"),
                (Command::new(0x04, 0, &[1]), 0, "deleting"),
            ],
        );
    });
}

/// The controller gets all the messages of `send` in the same turn.
fn in_one_write(host: &mut Host, send: impl FnOnce(&mut Host)) {
    let (recorder, mut recording) = UnixStream::pair().unwrap();
    let socket = std::mem::replace(&mut host.vmm.socket, recorder);
    send(host);
    host.vmm.socket = socket;
    let mut messages = Vec::new();
    recording.read_to_end(&mut messages).unwrap();
    host.vmm.socket.write_all(&messages).unwrap();
}

pub fn bad_doorbells() {
    with_a_host(|host| {
        for (shadowed, doorbell, value, event) in [
            (false, 2, 8, 0x01_01_00),
            (false, 2, u16::MAX, 0x01_01_00),
            (false, 3, 1, 0x01_01_00),
            (false, 4, 1, 0x01_00_00),
            (false, 1000, 1, 0x01_00_00),
            (true, 2, 8, 0x01_01_00),
        ] {
            host.create(1, [8; 2]);
            if shadowed {
                host.use_shadow();
            }
            let request = host.submit(0, Command::new(0x0c, 0, &[]));
            host.ring(doorbell, value);
            host.vmm.write(BAR, 0x1000 + doorbell * 4, value.into());
            let completion = host.take(0);
            assert_eq!((completion.id, completion.status, completion.result), (request, 0, event));
            // Reading the log settles this mistake too, so the next case must not hear of it.
            let page = host.pages(4096);
            in_one_write(host, |host| {
                host.vmm.write(BAR, 0x1000 + doorbell * 4, value.into());
                host.submit(0, Command::new(0x02, !0, &[15 << 16 | 1]).prps(page, 0));
            });
            assert_eq!(host.take(0).status, 0);
            assert_eq!(host.get(page + 8, 4), [0xff; 4], "the error is of no command");
            assert_eq!(
                [0x00, 0x04].map(|opcode| host.status(0, Command::new(opcode, 0, &[1]))),
                [0, 0]
            );
        }
        host.create(1, [8; 2]);
        assert_eq!(host.status(1, Command::new(0, 1, &[])), 0);
    });
}

pub fn bad_pointers() {
    with_a_host(|host| {
        host.create(1, [8; 2]);
        let (page, lists) = (host.pages(16 * KIB), host.pages(4096));
        let list = |at: u64, entries: &[u64]| {
            host.put(
                lists + at,
                &entries.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>(),
            );
            lists + at
        };
        let kind = |kind: u64, len: u64| kind << 56 | len;
        let (one, two, three) =
            [7, 15, 23].map(|last| Command::new(WRITE, 1, &[0, 0, last])).into();
        let cases = [
            (one.prps(page + 2, page + 4096), 0x13, "not at a dword"),
            (one.prps(0, 0), 0x04, "below RAM"),
            (one.prps(OUTSIDE, 0), 0x04, "past RAM"),
            (two.prps(u64::MAX - 4095, 0), 0x04, "around the end of all addresses"),
            (two.prps(page, page + 4100), 0x13, "a second page with an offset"),
            (two.prps(page, OUTSIDE), 0x04, "a second page past RAM"),
            (three.prps(page, lists + 4), 0x13, "a list that is not aligned"),
            (three.prps(page, OUTSIDE), 0x04, "a list past RAM"),
            (three.prps(page, list(0, &[page, page + 512])), 0x13, "an entry with an offset"),
            (three.prps(page, list(4088, &[lists + 4088])), 0x13, "a list that leads to itself"),
            (one.sgl([page, kind(0, 4092)]), 0x0f, "too short"),
            (one.sgl([page, kind(0, 4100)]), 0x0f, "too long"),
            (one.sgl([OUTSIDE - 512, kind(0, 4096)]), 0x04, "past RAM"),
            (one.sgl([page, kind(0x10, 4096)]), 0x11, "a bit bucket"),
            (one.sgl([lists, kind(0x30, 17)]), 0x0d, "a segment that ends inside a descriptor"),
            (one.sgl([list(64, &[lists, kind(0x20, 16)]), kind(0x30, 16)]), 0x0d, "past the last"),
            (one.sgl([list(96, &[lists + 96, kind(0x20, 16)]), kind(0x20, 16)]), 0x0e, "a loop"),
            (one.sgl([page, kind(0x30, 0xffff_fff0)]), 0x0e, "endless"),
        ];
        assert_statuses(host, 1, &cases);
        assert_statuses(
            host,
            0,
            &[(Command::new(0x06, 0, &[1]).prps(OUTSIDE, 0), 0x04, "identify")],
        );
    });
}

pub fn bad_commands() {
    with_a_host(|host| {
        host.create(1, [8; 2]);
        let page = host.pages(4096);
        host.put(
            page,
            [[0, 8, 0, 0], [0, 8, BLOCKS - 7, 0]]
                .map(|it| it.map(u32::to_le_bytes).concat())
                .concat()
                .as_slice(),
        );
        let new = |opcode, namespace, dwords: &[u32]| {
            Command::new(opcode, namespace, dwords).prps(page, 0)
        };
        let mut fused = new(WRITE, 1, &[]);
        fused.0[0] |= 1 << 8;
        assert_statuses(
            host,
            1,
            &[
                (new(READ, 1, &[BLOCKS]), 0x80, "the first block past the end"),
                (new(WRITE, 1, &[BLOCKS - 1, 0, 1]), 0x80, "across the end"),
                (new(WRITE, 1, &[!0, !0, 1]), 0x80, "around all block numbers"),
                (new(WRITE, 1, &[0, 1 << 23]), 0x80, "around all byte numbers"),
                (new(0x08, 1, &[0, 0, 0xffff]), 0x80, "zeroing past the end"),
                (new(0x09, 1, &[1, 4]), 0x80, "a second range past the end"),
                (new(READ, 1, &[0, 0, 2048]), 0x02, "one block more than the largest transfer"),
                (new(WRITE, 0, &[]), 0x0b, "namespace 0"),
                (new(WRITE, 2, &[]), 0x0b, "namespace 2"),
                (new(0x05, 1, &[]), 0x285, "a compare that differs"),
                (fused, 0x02, "fused"),
            ],
        );
        for opcode in (0..=255).filter(|it| ![0, 1, 2, 5, 8, 9].contains(it)) {
            assert_eq!(host.status(1, new(opcode, 1, &[])), 1, "opcode {opcode:#x}");
        }
        // Among them format, firmware, security, sanitize and the vendor's own.
        for opcode in (0..=255).filter(|it| ![0, 1, 2, 4, 5, 6, 8, 9, 0xa, 0xc, 0x7c].contains(it))
        {
            assert_eq!(host.status(0, new(opcode, 1, &[])), 1, "admin opcode {opcode:#x}");
        }
        assert_statuses(
            host,
            0,
            &[
                (new(0x06, 0, &[0xff]), 0x02, "no such structure"),
                (new(0x06, 2, &[0]), 0x0b, "no such namespace"),
                (new(0x02, !0, &[0xee]), 0x109, "no such log"),
                (new(0x02, !0, &[0xffff_0002, 0xffff]), 0x02, "16 GiB of a log"),
                (new(0x02, !0, &[2, 0, 516]), 0x02, "past the end of a log"),
                (new(0x0a, 0, &[0xee]), 0x02, "no such feature"),
                (new(0x09, 0, &[1 << 31 | 6]), 0x10d, "saving a feature"),
            ],
        );
        (0..4).for_each(|_| _ = host.submit(0, Command::new(0x0c, 0, &[])));
        assert_statuses(
            host,
            0,
            &[(Command::new(0x0c, 0, &[]), 0x105, "a fifth request for events")],
        );
    });
}

pub fn a_full_completion_queue() {
    with_a_host(|host| {
        for (queue, shadowed) in [(1, false), (2, true)] {
            if shadowed {
                host.use_shadow();
            }
            host.create(queue, [256, 4]);
            let (queue, page) = (usize::from(queue), host.pages(4096));
            let mut ids: Vec<_> = (0..200)
                .map(|_| host.submit(queue, Command::new(READ, 1, &[]).prps(page, 0)))
                .collect();
            wait_until("three completions", || host.peek(queue, 2).is_some());
            assert_eq!(host.status(0, Command::new(0x0a, 0, &[6])), 0, "other queues go on");
            assert_eq!(host.peek(queue, 3), None, "it has overrun the queue");
            while !ids.is_empty() {
                let completion = host.take(queue);
                ids.remove(ids.iter().position(|id| *id == completion.id).expect("each once"));
                assert_eq!(completion.status, 0);
            }
            (0..200).for_each(|_| _ = host.submit(queue, Command::new(0, 1, &[])));
        }
        assert_eq!(host.status(0, Command::new(0x00, 0, &[1])), 0, "a full one can be deleted");
    });
}

pub fn bad_registers_and_messages() {
    with_a_host(|host| {
        for (register, value, configuration) in
            [(0x2c, 0, ENABLED), (0x24, 31 << 16, ENABLED), (0x3c, 0, ENABLED | 1 << 7)]
        {
            host.disable();
            host.vmm.write(BAR, register, value);
            host.vmm.write(BAR, CC, configuration);
            assert_eq!(host.vmm.read(BAR, CSTS) & 2, 2, "a fatal status");
            host.disable();
            host.enable();
        }
        const EINVAL: Result<Vec<u8>, u32> = Err(22);
        for (region, offset, len) in [
            (BAR, 0x4000, 4),
            (BAR, usize::MAX, 4),
            (BAR, 0, 1 << 30),
            (CONFIG, 4095, 2),
            (1, 0, 4),
        ] {
            assert_eq!(host.vmm.try_to_read(region, offset, len), EINVAL);
        }
        assert_eq!(
            [2, 3, 5, 8, 10, 99].map(|command| host.vmm.call(command, &[0; 3], &[])),
            [EINVAL; 6]
        );
        assert_eq!(host.vmm.map(), Err(17));

        host.vmm.ram.set_len(0).unwrap();
        host.vmm.write(BAR, 0x1000, 1);
        assert_eq!((&host.vmm.socket).read(&mut [0]).unwrap(), 0, "it is hung up on");
    });
}
