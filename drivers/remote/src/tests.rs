//! Each protocol against a server whose every reply is right, but for a few bytes that a seed picks.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::pin::pin;
use std::task::{Context, Poll, Waker};

use fastrand::Rng;
use vblk_nvme::identify;
use vblk_os::Slice;
use vblk_ring::{Op, Status};
use zerocopy::{FromZeros, IntoBytes};

use super::*;
use crate::server::{MAX_DATA, Server, Shape};

/// Replies in their order, each with the number of its socket.
type Script = Vec<(usize, Vec<u8>)>;

/// Opens a connection, and has it write 8 KiB. `prepare` comes between. Returns what was sent on
/// the last socket.
fn play_with<D: Dialer>(
    script: &Script,
    dialer: impl FnOnce(Sockets) -> D,
    prepare: impl AsyncFnOnce(&D, &mut D::Server, Shape) -> anyhow::Result<()>,
) -> anyhow::Result<Vec<u8>> {
    let ((link, _supervisor), timeout) = (Link::pair()?, Duration::from_secs(5));
    let settings =
        Settings { timeout, gives_up: true, writes: true, is_leg: true, ..Settings::default() };
    let site = Rc::new(Site::new(link, settings)?);
    let count = script.iter().map(|(socket, _)| socket + 1).max().unwrap();
    let (ours, theirs): (Vec<_>, Vec<_>) = (0..count).map(|_| UnixStream::pair().unwrap()).unzip();
    ours.iter().for_each(|socket| socket.set_nonblocking(true).unwrap());
    site.dialed.set(Some(Ok(ours.into_iter().map(OwnedFd::from).collect())));
    let (dialer, keep) = (
        dialer(Sockets::new(site.clone(), Vec::new())?),
        Keep::new(&Slice::anonymous(KEEP_BYTES)?),
    );
    let zeros = Slice::anonymous(MAX_DATA as usize)?;
    let mut work = pin!(async {
        let (mut server, shape) = recover::connect(&site, &dialer, &keep, &zeros).await?;
        prepare(&dialer, &mut server, shape).await?;
        let mut rest =
            Command { op: Op::Write, offset: 8192, len: 8192, data: Some(zeros.slice(0, 8192)) };
        server.submit(0, shape.cut(&mut rest, &zeros).unwrap());
        let mut done = Vec::new();
        let ended = site.until(timeout, || server.poll(&mut done).map(|_| done.pop())).await?;
        anyhow::ensure!(ended == (0, Status::Ok));
        server.leave().await
    });
    let mut replies = script.iter();
    for turn in 0..500 {
        if let Poll::Ready(result) = work.as_mut().poll(&mut Context::from_waker(Waker::noop())) {
            let (mut last, mut sent) = (&theirs[count - 1], Vec::new());
            last.set_nonblocking(true)?;
            let _ = last.read_to_end(&mut sent);
            return result.map(|()| sent);
        }
        match replies.next() {
            Some((socket, bytes)) => drop((&theirs[*socket]).write_all(bytes)),
            None => site.begin(Duration::from_secs(turn)),
        }
        site.note_event();
    }
    panic!("it hangs");
}

fn play<D: Dialer>(script: &Script, dialer: impl FnOnce(Sockets) -> D) -> anyhow::Result<()> {
    play_with(script, dialer, async |_, _, _| Ok(())).map(drop)
}

fn never_panics_or_hangs<D: Dialer>(script: &Script, dialer: fn(Sockets) -> D) {
    play(script, dialer).unwrap();
    let is_refused = |seed: &u64| {
        let (mut rng, mut script) = (Rng::with_seed(*seed), script.clone());
        for _ in 0..rng.u8(1..4) {
            let (_, bytes) = rng.choice(&mut script).unwrap();
            // Most of what matters is in a header, or early in a page.
            let at = rng.usize(..bytes.len().min([24, 160, 4096][rng.clone().usize(..3)]));
            match rng.u8(..8) {
                0 => bytes.truncate(at + 1),
                1..3 => bytes[at] ^= 1 << rng.u8(..8),
                3..6 => bytes[at] = [0, 1, 0xff][rng.usize(..3)],
                _ => bytes[at] = rng.u8(..),
            }
        }
        std::panic::catch_unwind(|| play(&script, dialer))
            .unwrap_or_else(|_| panic!("seed {seed}"))
            .is_err()
    };
    // Some damage is noticed and some is harmless, or the damage misses its aim.
    let refused = (0..3000).filter(is_refused).count();
    assert!((300..2950).contains(&refused), "{refused} of 3000 were refused");
}

#[test]
fn no_nbd_server_harms_the_client() {
    let option = |kind: u32, data: &[u8]| {
        let words = [7, kind, data.len().try_into().unwrap()].map(u32::to_be_bytes);
        [&0x3_e889_0455_65a9u64.to_be_bytes()[..], words.as_bytes(), data].concat()
    };
    let reply = |len: usize| [&[0x67, 0x44, 0x66, 0x98][..], &vec![0; 12 + len]].concat();
    let script = [
        b"NBDMAGICIHAVEOPT\0\x03".to_vec(),
        option(3, &[0, 0, 0, 0, 0, 0, 1, 0, 0, 0, 0, 0x6d]),
        option(3, &[0, 3, 0, 0, 0, 1, 0, 0, 16, 0, 2, 0, 0, 0]),
        option(1, &[]),
        reply(512),
        // The flush of a first connection, and the write.
        reply(0),
        reply(0),
    ];
    never_panics_or_hangs(&script.map(|it| (0, it)).into(), |sockets| nbd::Dial {
        sockets,
        export: String::new(),
    });
}

fn pdu(kind: u8, flags: u8, words: [u32; 4], data: &[u8]) -> Vec<u8> {
    let len = u32::try_from(24 + data.len()).unwrap().to_le_bytes();
    [
        &[kind, flags, 24, if data.is_empty() { 0 } else { 24 }][..],
        &len,
        words.map(u32::to_le).as_bytes(),
        data,
    ]
    .concat()
}

fn response(low: u32, high: u32) -> Vec<u8> {
    pdu(5, 0, [low, high, 0, 0], &[])
}

fn data(bytes: &[u8]) -> Vec<u8> {
    pdu(7, 12, [0, 0, bytes.len().try_into().unwrap(), 0], bytes)
}

fn nvme_dialer(sockets: Sockets) -> nvme_tcp::Dial {
    let (subsystem, host) = ("far".into(), "near".into());
    nvme_tcp::Dial {
        sockets,
        target: NvmeTcp { subsystem, namespace: 1, host, host_id: [1; 16], digests: false },
    }
}

/// What a target sends, up to the end of the first read. One that `reserves` takes 16 bytes of
/// data inside a command.
fn nvme_handshake(reserves: bool) -> Script {
    let greeting = [&[1, 0, 128, 0, 128, 0, 0, 0, 0, 0, 0, 0, 0, 16][..], &[0; 114]].concat();
    let (mut controller, mut namespace) =
        (identify::Controller::new_zeroed(), identify::Namespace::new_zeroed());
    (controller.version, namespace.blocks, namespace.formats[0].block_shift) =
        (0x1_0400.into(), 4096.into(), 9);
    if reserves {
        controller.optional_nvm = (1 << 5).into();
        controller.capsule_sizes[0] = 5.into();
        namespace.as_mut_bytes()[31] = 1 << 1;
    }
    vec![
        (0, greeting.clone()),
        (0, response(1, 0)),
        (0, response(1 << 24 | 127, 1 << 5)),
        (0, response(0, 0)),
        (0, response(1, 0)),
        (0, data(controller.as_bytes())),
        (0, data(namespace.as_bytes())),
        (0, data(&[&[3, 16, 0, 0][..], &[7; 16], &[0; 4076]].concat())),
        (0, response(0, 0)),
        (1, greeting),
        (1, response(1, 0)),
        (1, data(&[0; 512])),
    ]
}

fn nvme_write() -> Script {
    vec![(1, pdu(9, 0, [0, 0, 8192, 0], &[])), (1, response(0, 0))]
}

#[test]
fn no_nvme_target_harms_the_host() {
    let mut script = nvme_handshake(false);
    script.push((0, response(0, 0)));
    never_panics_or_hangs(&[script, nvme_write()].concat(), nvme_dialer);
}

#[test]
fn a_reservation_is_taken_from_its_holder_only_when_that_is_allowed_and_is_given_back() {
    let (done, conflict) = ((1, response(0, 0)), (1, pdu(5, 0, [0, 0, 0, 0x83 << 17], &[])));
    // The second of two registrants holds it.
    let mut report = [0; 4096];
    report[64 + 8] = 6;
    report[128 + 2] = 1;
    report[128 + 8] = 7;
    let preempting = vec![done.clone(), conflict, (1, data(&report)), done.clone()];
    let script = [nvme_handshake(true), preempting, nvme_write(), vec![done]].concat();
    let reserve = |may_preempt| {
        play_with(&script, nvme_dialer, async |dialer, server, shape| {
            assert!(shape.reserves);
            dialer.reserve(server, may_preempt).await
        })
    };
    assert_eq!(reserve(false).unwrap_err().to_string(), server::HAS_A_WRITER);

    let (sent, mut commands) = (reserve(true).unwrap(), Vec::new());
    let mut rest = &sent[..];
    while let [kind, _, _, _, a, b, c, d, ..] = *rest {
        let pdu;
        (pdu, rest) = rest.split_at(u32::from_le_bytes([a, b, c, d]) as usize);
        if kind == 4 && pdu.len() == 8 + 64 + 16 {
            // The opcode, the action, the type, and the lowest byte of each key.
            commands.push([pdu[8], pdu[48], pdu[49], pdu[72], pdu[80]]);
        }
    }
    let expected = [[0x0d, 0, 0, 0, 1], [0x11, 0, 1, 1, 0], [0x11, 2, 1, 1, 7], [0x0d, 1, 0, 1, 0]];
    assert_eq!(commands, expected);
}
