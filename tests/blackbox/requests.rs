//! A malformed request, on a front end or the control socket, gets an error. It changes no file,
//! restarts no process and does not disturb the next request.

use std::io::ErrorKind::{ConnectionReset, InvalidInput, StorageFull, UnexpectedEof};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixStream;

use rustix::io::Errno;
use serde_json::{Value, json};
use vblk_testkit::{DEADLINE, KIB, MIB, Nbd, Stack};

use crate::{FUNCTIONS, assert_filled, plain_stack, started, used};

/// Runs `abuse` on a stack with 4 KiB blocks. It has been restarted since it was written, so that
/// the mirror has nothing left to tidy up.
fn harmless(abuse: impl FnOnce(&Stack)) {
    let stack = plain_stack();
    stack.set("crypt.secret.sector_size = 4096");
    let stack = started(used(stack));
    stack.unchanged_by(|| abuse(&stack));
    assert_filled(&stack, 1);
    assert_eq!(FUNCTIONS.map(|name| stack.restarts(name)), [0; 3]);
    assert_eq!(stack.restarts("router"), 0);
}

#[test]
fn malformed_nbd_requests_get_the_errors_of_the_specification() {
    harmless(|stack| {
        let mut nbd = stack.nbd("web.nbd");
        let (end, block) = (nbd.size(), 4 * KIB);
        let mut error = |command, flags, offset, len| {
            let payload = vec![1; if command == Nbd::WRITE { len } else { 0 }];
            nbd.request(command, flags, offset, len, &payload).err().map(|error| error.kind())
        };
        for (command, beyond) in [
            (Nbd::READ, InvalidInput),
            (Nbd::WRITE, StorageFull),
            (Nbd::TRIM, InvalidInput),
            (Nbd::WRITE_ZEROES, StorageFull),
        ] {
            // The last of these wraps around to the start of the disk.
            for offset in [end - block, end, block.wrapping_neg()] {
                assert_eq!(
                    error(command, 0, offset, 2 * block),
                    Some(beyond),
                    "{command} {offset}"
                );
            }
            for (offset, len) in [(512, block), (0, 512), (1, 1), (0, 0)] {
                let got = error(command, 0, offset, len);
                assert_eq!(got, Some(InvalidInput), "{command} of {len} at {offset}");
            }
            assert_eq!(error(command, 0x8000, 0, block), Some(InvalidInput), "{command}'s flag");
        }
        assert_eq!(error(99, 0, 0, block), Some(InvalidInput));
        assert_eq!(error(Nbd::READ, 0, end - block, block), None);
    });
}

#[test]
fn a_bad_nbd_magic_or_export_name_ends_only_that_connection() {
    harmless(|stack| {
        let (mut bad, mut good) = (stack.nbd("web.nbd"), stack.nbd("web.nbd"));
        bad.send_raw(&[0x55; 28]).unwrap();
        assert!(matches!(bad.receive_raw(1).unwrap_err().kind(), UnexpectedEof | ConnectionReset));
        let unknown = Nbd::connect(&stack.path("web.nbd"), "nothing").err().unwrap();
        // NBD_REP_ERR_UNKNOWN.
        assert!(unknown.to_string().contains("0x80000006"), "{unknown}");
        good.read(0, 4 * KIB).unwrap();
    });
}

#[test]
fn vhost_user_requests_out_of_range_or_misaligned_get_an_io_error() {
    harmless(|stack| {
        let mut vhost = stack.vhost("web.vhost");
        let (end, block) = (vhost.size(), 4 * KIB);
        let ranges =
            [(end - block, 2 * block), (end, block), (1 << 62, block), (512, block), (0, 512)];
        for (offset, len) in ranges {
            let errors = [
                vhost.read(offset, len).err(),
                vhost.write(offset, &vec![1; len]).err(),
                vhost.discard(offset, len).err(),
                vhost.write_zeroes(offset, len, true).err(),
            ];
            let errors = errors.map(|error| Errno::from_io_error(&error?));
            assert_eq!(errors, [Some(Errno::IO); 4], "{len} at {offset}");
        }
        vhost.read(end - block, block).unwrap();
    });
}

fn control(stack: &Stack) -> BufReader<UnixStream> {
    let stream = UnixStream::connect(stack.path("run/control.sock")).unwrap();
    stream.set_read_timeout(Some(DEADLINE)).unwrap();
    BufReader::new(stream)
}

fn ask(control: &mut BufReader<UnixStream>, line: impl AsRef<[u8]>) -> Value {
    // The server hangs up in the midst of a line that is too long.
    let _ = control.get_mut().write_all(&[line.as_ref(), b"\n"].concat());
    serde_json::from_str(&control.lines().next().unwrap().unwrap()).unwrap()
}

#[test]
fn the_control_socket_answers_garbage_with_json_rpc_errors() {
    harmless(|stack| {
        // A client that never finishes its line holds up nobody.
        let mut stalled = control(stack);
        stalled.get_mut().write_all(b"{").unwrap();

        let client = &mut control(stack);
        let call = |method: &str, params: Value| {
            json!({"jsonrpc": "2.0", "id": 7, "method": method, "params": params}).to_string()
        };
        for (line, code, id) in [
            (b"\xff\0 garbage".to_vec(), -32700, None),
            (vec![b'['; 100_000], -32700, None),
            (b"[]".to_vec(), -32600, None),
            (br#"{"id": 7, "method": "down"}"#.to_vec(), -32600, Some(7)),
            (call("dance", json!({})).into(), -32601, Some(7)),
            (call("snap.create", json!("pool/web@x")).into(), -32602, Some(7)),
            (call("mirror.force", json!({"mirror": "pool", "leg": "a"})).into(), -32602, Some(7)),
            (call("snap.create", json!({"snapshots": ["pool/no@x"]})).into(), 1, Some(7)),
        ] {
            let reply = ask(client, line);
            assert_eq!((&reply["error"]["code"], &reply["id"]), (&json!(code), &json!(id)));
            assert!(reply["jsonrpc"] == "2.0" && reply["error"]["message"].is_string(), "{reply}");
        }
        // A notification gets no reply, so the next one is that of the call behind it.
        let notification = r#"{"jsonrpc": "2.0", "method": "dance"}"#;
        let reply = ask(client, format!("{notification}\n{}", call("status", json!({}))));
        assert_eq!(reply["result"]["router"]["pid"], stack.pid("router"));

        assert_eq!(ask(client, vec![b'x'; 2 * MIB])["error"]["code"], -32700);
    });
}

#[test]
fn the_control_socket_is_open_to_its_owner_only() {
    let stack = started(plain_stack());
    for name in ["run", "run/control.sock"] {
        assert_eq!(stack.path(name).metadata().unwrap().mode() & 0o677, 0o600, "{name}");
    }
}

#[test]
fn encrypted_data_may_be_cut_anywhere_also_inside_a_sector() {
    use vblk_testkit::virtio::{self, Guest, IN, OUT, WRITABLE};

    let stack = started(crate::plain_stack());
    let socket = std::os::unix::net::UnixStream::connect(stack.path("web.vhost")).unwrap();
    let (mut vmm, mut guest) = (virtio::negotiate(socket, 0), Guest::new(0));
    guest.attach(&mut vmm);
    let data = vblk_testkit::noise(1, 4608);
    let cut = |start: usize, flags, edges: [usize; 5]| -> Vec<_> {
        edges.windows(2).map(|it| (start + it[0], it[1] - it[0], flags)).collect()
    };
    let (from, to) = (guest.put(&data), guest.put(&[0; 4609]) + 1);
    assert_eq!(guest.request(OUT, 125, &cut(from, 0, [0, 1, 700, 4097, 4608])), 0);
    assert_eq!(guest.request(IN, 125, &cut(to, WRITABLE, [0, 511, 513, 4607, 4608])), 0);
    assert!(guest.get(to, 4608) == data);
    assert!(stack.nbd("web.nbd").read(125 * 512, 4608).unwrap() == data);
}
