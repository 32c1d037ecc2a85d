#![allow(unsafe_code)]

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use io_uring::{opcode, types};
use rustix::event::{PollFd, PollFlags};
use rustix::io::Errno;

use super::ring::Memory;
use super::transfer::Target;
use super::*;

const MIB: u64 = 1 << 20;
const PAGE: u64 = 4096;

fn run(io: &mut FileIo, op: Op, range: Range<u64>, data: &[Slice]) -> io::Result<()> {
    let mut result = io.submit(0, 7, op, range, data.iter().cloned());
    while result.is_none() {
        sleep(io);
        io.poll(|token, outcome| result = Some(outcome).filter(|_| token == 7));
    }
    result.unwrap()
}

/// As a worker does between turns, so that a lost wake-up is a hang.
fn sleep(io: &mut FileIo) {
    if !io.has_unsent() && io.prepare_to_sleep() {
        let handle = io.handle().unwrap();
        let _ = rustix::event::poll(&mut [PollFd::new(&handle, PollFlags::IN)], None);
    }
}

/// Not on a tmpfs.
fn file_on_disk(len: u64) -> File {
    let file = tempfile::tempfile_in("/var/tmp").unwrap();
    file.set_len(len).unwrap();
    file
}

#[test]
fn every_engine_scatters_zeroes_and_finds_holes() {
    let (disk, memory) = ("/var/tmp", "/dev/shm");
    for (mut io, folder) in [
        (FileIo::new().unwrap(), &disk),
        (FileIo::with_ring(Ring::in_memory(Memory::Kernels)).unwrap(), &disk),
        (FileIo::with_ring(Err(Errno::NOSYS.into())).unwrap(), &disk),
        (FileIo::new().unwrap(), &memory),
    ] {
        let file = tempfile::tempfile_in(folder).unwrap();
        file.set_len(8 * MIB).unwrap();
        io.add(file.try_clone().unwrap().into(), None).unwrap();
        let mut expected: Vec<u8> =
            (0..3 << 20).map(|at| (at % 251 + 1u32).to_le_bytes()[0]).collect();
        let buffer = Slice::anonymous(expected.len()).unwrap();
        buffer.write(0, &expected);
        // More pieces than one system call takes.
        let pieces: Vec<_> = (0..3072).map(|piece| buffer.slice(piece * 1024, 1024)).collect();
        run(&mut io, Op::Write, MIB..4 * MIB, &pieces).unwrap();
        assert_eq!(io.first_hole(0, 0..8 * MIB), Some(0..MIB));
        assert_eq!(io.first_hole(0, MIB..8 * MIB), Some(4 * MIB..8 * MIB));

        run(&mut io, Op::Zero, MIB + 512..2 * MIB + 1024, &[]).unwrap();
        run(&mut io, Op::Unmap, 3 * MIB + 512..3 * MIB + 9216, &[]).unwrap();
        run(&mut io, Op::Flush, 0..0, &[]).unwrap();
        expected[512..(1 << 20) + 1024].fill(0);
        expected[(2 << 20) + 512..(2 << 20) + 9216].fill(0);
        let mut stored = vec![0; expected.len()];
        file.read_exact_at(&mut stored, MIB).unwrap();
        assert!(stored == expected);

        file.set_len(2 * MIB).unwrap();
        let short = run(&mut io, Op::Read, MIB..4 * MIB, &pieces).unwrap_err();
        assert_eq!(short.kind(), io::ErrorKind::UnexpectedEof);
        assert_eq!(io.first_hole(0, 3 * MIB..8 * MIB), None);
    }
}

#[test]
fn a_buffered_write_lands_whole_however_its_buffers_are_cut() {
    let (mut io, file) = (FileIo::new().unwrap(), file_on_disk(2 * MIB));
    io.add(file.try_clone().unwrap().into(), None).unwrap();
    let (buffer, mut rng) = (Slice::anonymous(1 << 20).unwrap(), fastrand::Rng::with_seed(1));
    for _ in 0..200 {
        let (mut pieces, mut len) = (Vec::new(), 0);
        for _ in 0..rng.usize(1..6) {
            let piece = [1, 512, 30_000, 65_535, 65_536, 65_537, 200_000][rng.usize(..7)];
            pieces.push(buffer.slice(len, piece));
            len += piece;
        }
        let (mut expected, mut stored) = (vec![0; len], vec![0; len]);
        rng.fill(&mut expected);
        buffer.write(0, &expected);
        let start = rng.u64(..MIB);
        run(&mut io, Op::Write, start..start + len as u64, &pieces).unwrap();
        file.read_exact_at(&mut stored, start).unwrap();
        assert!(stored == expected);
    }
}

#[test]
fn ring_refuses_to_open_a_file() {
    // Without io_uring there is no ring to escape through.
    let Ok(mut ring) = Ring::new() else {
        return assert!(FileIo::new().unwrap().jobs.ring.is_err());
    };
    let open = opcode::OpenAt::new(types::Fd(libc::AT_FDCWD), c"/dev/null".as_ptr()).build();
    // SAFETY: the path is a static string.
    unsafe { ring.push(open) };
    ring.submit();
    assert_eq!(ring.pop().unwrap().1.unwrap_err().raw_os_error(), Some(libc::EACCES));
}

#[test]
fn a_worker_has_thousands_of_files_and_writes_to_all_at_once() {
    const FILES: u32 = 3000;
    crate::process::raise_handle_limit();
    let mut io = FileIo::new().unwrap();
    let file = file_on_disk(u64::from(FILES) * 512);
    let data = Slice::anonymous(FILES as usize * 512).unwrap();
    let sector = |number: u32| data.slice(number as usize * 512, 512);
    for number in 0..FILES {
        assert_eq!(io.add(file.try_clone().unwrap().into(), None).unwrap(), number);
        assert_eq!(io.files[number as usize].in_ring, io.jobs.ring.is_ok());
        sector(number).store(0, &number);
    }
    for op in [Op::Write, Op::Read] {
        let mut left = FILES;
        for number in 0..FILES {
            let start = u64::from(number) * 512;
            let result = io.submit(number, 0, op, start..start + 512, [sector(number)].into_iter());
            left -= result.map_or(0, |result| result.map(|()| 1).unwrap());
        }
        while left > 0 {
            sleep(&mut io);
            io.poll(|_, result| left -= result.map(|()| 1).unwrap());
        }
        assert!((0..FILES).all(|number| sector(number).load::<u32>(0) == number));
        data.zero();
    }
    (0..FILES).for_each(|number| io.close(number));
}

#[test]
fn a_closed_file_is_in_use_no_more() {
    let file = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
    file.as_file().set_len(MIB).unwrap();
    let mut pinned = crate::file::pin(file.path()).unwrap();
    let locked = crate::file::open(&mut pinned, true).unwrap();
    let mut io = FileIo::new().unwrap();
    io.add(locked.file.into(), locked.fence).unwrap();
    // Another file keeps the crew at work.
    io.add(file_on_disk(MIB).into(), None).unwrap();
    run(&mut io, Op::Write, 0..512, &[Slice::anonymous(512).unwrap()]).unwrap();
    assert!(pinned.is_in_use());
    io.close(0);
    wait_until_unused(&pinned);
}

/// Another test may have forked with the fence open, and a ring lets go of it in the background.
fn wait_until_unused(pinned: &crate::file::Pinned) {
    let deadline = crate::now() + Duration::from_secs(120);
    while pinned.is_in_use() {
        assert!(crate::now() < deadline, "the fence is never closed");
        std::thread::sleep(Duration::from_millis(1));
    }
}

#[test]
fn a_read_is_served_at_once_only_if_all_of_it_is_cached() {
    let (mut io, file) = (FileIo::new().unwrap(), file_on_disk(8 * MIB));
    io.add(file.try_clone().unwrap().into(), None).unwrap();
    file.write_all_at(&vec![7; 8 << 20], 0).unwrap();
    let buffer = Slice::anonymous(8192).unwrap();
    let across_the_middle = 4 * MIB - PAGE..4 * MIB + PAGE;
    assert!(io.read_at_once(0, across_the_middle.clone(), [buffer.clone()].into_iter()));
    assert_eq!(buffer.load::<[u8; 8192]>(0), [7; 8192]);

    file.sync_all().unwrap();
    rustix::fs::fadvise(&file, 4 * MIB, None, rustix::fs::Advice::DontNeed).unwrap();
    buffer.zero();
    run(&mut io, Op::Read, across_the_middle.clone(), std::slice::from_ref(&buffer)).unwrap();
    assert_eq!(buffer.load::<[u8; 8192]>(0), [7; 8192]);

    file.set_len(4 * MIB).unwrap();
    assert!((0..100).all(|_| !io.read_at_once(
        0,
        across_the_middle.clone(),
        [buffer.clone()].into_iter()
    )));
}

#[test]
fn a_request_that_the_kernel_turns_away_is_submitted_again() {
    let (zeros, buffer) = (Slice::anonymous(4096).unwrap(), Slice::anonymous(512).unwrap());
    let target = Target { size: MIB, ..Target::default() };
    let again = || Err(Errno::AGAIN.into());
    let mut transfer = Transfer::default();
    for op in [Op::Read, Op::Write] {
        transfer.start(target, op, 0, 512, [buffer.clone()].into_iter());
        assert!(transfer.advance(again(), &zeros).is_none());
        transfer.advance(Ok(512), &zeros).unwrap().unwrap();
    }
    // The error of a flush may be that of a write-back, which is reported only once.
    transfer.start(target, Op::Flush, 0, 0, std::iter::empty());
    transfer.advance(again(), &zeros).unwrap().unwrap_err();
}

#[test]
fn a_remote_file_is_asked_for_its_length_at_a_flush_and_not_at_each_read() {
    let (mut io, file) = (FileIo::new().unwrap(), tempfile::tempfile().unwrap());
    file.set_len(MIB).unwrap();
    io.add(file.try_clone().unwrap().into(), None).unwrap();
    io.files[0].is_remote = true;
    assert!(io.is_whole(0));
    assert!(io.files[0].whole_until > Duration::ZERO);
    io.files[0].whole_until = Duration::MAX;
    file.set_len(PAGE).unwrap();
    assert!(io.is_whole(0));
    run(&mut io, Op::Flush, 0..0, &[]).unwrap();
    assert!(!io.is_whole(0));
}

#[test]
fn a_file_is_in_use_until_its_crew_and_the_ring_have_let_go_of_it() {
    // A read-only file has no crew, and only a direct file's fence is in the ring.
    for (writes, is_direct) in [(true, false), (false, true)] {
        let file = tempfile::NamedTempFile::new_in("/var/tmp").unwrap();
        let mut pinned = crate::file::pin(file.path()).unwrap();
        let locked = crate::file::open(&mut pinned, writes).unwrap();
        if is_direct {
            crate::file::bypass_cache(&locked.file).unwrap();
        }
        let mut io = FileIo::new().unwrap();
        io.add(locked.file.into(), locked.fence).unwrap();
        // As when the process dies: its own handles go first.
        let was_in_ring = io.files.remove(0).in_ring;
        assert!(pinned.is_in_use() || (is_direct && !was_in_ring));
        drop(io);
        wait_until_unused(&pinned);
    }
}
