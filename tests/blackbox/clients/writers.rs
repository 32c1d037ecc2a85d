//! A disk has one writing client. Each loopback address is a client, so one process can be several.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::OwnedFd;

use vblk_testkit::nvme_host::Host;
use vblk_testkit::{
    ForkGuard, MIB, Nbd, Process, Signal, Stack, Vhost, assert_says, noise, reserve_port,
    wait_until,
};
use vblk_vdisk::Client;

use crate::{CRYPT, small, started};

/// A running stack whose disk has every endpoint on a Unix socket, and NBD over TCP.
struct Served {
    stack: Stack,
    address: SocketAddr,
    _reserved: OwnedFd,
}

impl Served {
    fn new(changes: &[&str]) -> Self {
        let (stack, (address, _reserved)) = (small(changes), reserve_port());
        stack.set(&format!(
            "disk.web = {{ nbd = '{address}', vfio_user = 'web.vfio', vdisk = 'web.vdisk' }}"
        ));
        Self { stack: started(stack), address, _reserved }
    }

    /// Connects from 127.0.0.`host`.
    fn nbd(&self, host: u8) -> Nbd {
        Nbd::connect_tcp(Ipv4Addr::new(127, 0, 0, host), self.address, "").unwrap()
    }

    /// The same, for a client that has written.
    #[track_caller]
    fn writer(&self, host: u8) -> Nbd {
        let mut nbd = self.nbd(host);
        nbd.write(0, &[host; 512]).unwrap();
        nbd
    }

    #[track_caller]
    fn assert_refuses(&self, host: u8) {
        assert_refused(self.nbd(host).write(0, &[host; 512]));
    }
}

#[track_caller]
fn assert_refused(result: io::Result<()>) {
    assert_eq!(result.map_err(|error| error.kind()), Err(ErrorKind::PermissionDenied));
}

#[track_caller]
fn wait_for_client(stack: &Stack, words: &str) {
    let shows = || stack.node("web")["client"].as_str().is_some_and(|it| it.contains(words));
    wait_until(&format!("status to show {words}"), shows);
}

#[test]
fn a_second_writer_is_refused_while_readers_and_the_firsts_other_connections_are_not() {
    let served = Served::new(&[]);
    let (mut second, first) = (served.nbd(3), [served.writer(2), served.writer(2)]);
    assert_refused(second.write(0, &[3; 512]));
    assert_refused(second.trim(0, 4096));
    assert_refused(second.zero(0, 4096, true));
    second.flush().unwrap();
    assert_eq!(second.read(0, 512).unwrap(), [2; 512]);
    served.stack.wait_for_log(&["refused a write by 127.0.0.3", "127.0.0.2, process"]);
    wait_for_client(&served.stack, "127.0.0.2");

    assert!(Vhost::connect(&served.stack.path("web.vhost")).is_err());
    let ring = Client::open(&served.stack.path("web.vdisk"));
    assert_eq!(ring.err().map(|error| error.kind()), Some(ErrorKind::WouldBlock));
    assert_says(&served.stack.run("vm web").fails(1), &["in use by 127.0.0.2", "disk evict web"]);
    drop(first);
    second.write(0, &[3; 512]).unwrap();
}

#[test]
fn every_endpoint_claims_and_frees_the_disk_the_moment_it_hangs_up() {
    let served = Served::new(&[]);
    let stack = &served.stack;
    let mut readers = [(); 8].map(|()| served.nbd(2)).into_iter();
    let mut alternate = |protocol: &str, holder: &dyn Fn() -> Box<dyn std::any::Any>| {
        for mut nbd in readers.by_ref().take(2) {
            let holder = holder();
            wait_for_client(stack, protocol);
            assert_refused(nbd.write(0, &[2; 512]));
            drop(holder);
            nbd.write(0, &[2; 512]).unwrap();
        }
    };
    alternate("over vhost-user", &|| Box::new(stack.vhost("web.vhost")));
    alternate("over vfio-user", &|| Box::new(Host::connect(&stack.path("web.vfio"))));
    alternate("over vdisk", &|| {
        let forks = ForkGuard::default();
        Box::new((Client::open(&stack.path("web.vdisk")).unwrap(), forks))
    });
    alternate("127.0.0.3", &|| Box::new(served.writer(3)));
    wait_until("the disk to be free", || stack.node("web").get("client").is_none());
}

#[test]
fn the_next_writer_waits_for_the_last_writes_of_one_that_left_by_another_endpoint() {
    let served = Served::new(&[CRYPT]);
    let (stack, mut next) = (&served.stack, served.nbd(2));
    let (mut vhost, crypt, calls) =
        (stack.vhost("web.vhost"), stack.proc("secret"), stack.calls("secret"));
    crypt.signal(Signal::STOP);
    vhost.buffer(0).fill(1);
    vhost.submit(0, vblk_testkit::Op::Write(0, 4096));
    vhost.send();
    wait_until("the write to be taken", || stack.calls("secret") == calls + 1);
    drop(vhost);
    next.send(Nbd::WRITE, 0, 0, 4096, &[2; 4096]).unwrap();
    // By the end of another client's handshake the router has seen that write.
    served.nbd(3);
    assert_eq!((stack.calls("secret"), stack.restarts("secret")), (calls + 1, 0));
    crypt.signal(Signal::CONT);
    next.reply(0).unwrap();
    assert_eq!(next.read(0, 4096).unwrap(), [2; 4096]);
}

#[test]
fn a_claim_and_an_eviction_outlive_the_router() {
    let served = Served::new(&[]);
    let stack = &served.stack;
    let mut evicted = served.writer(2);
    stack.kill("router");
    stack.wait_for_state("web", "ok");
    served.assert_refuses(3);
    evicted.write(0, &[2; 512]).unwrap();
    wait_for_client(stack, "127.0.0.2");
    assert_says(&stack.run("disk evict web").ok(), &["evicted 127.0.0.2"]);
    assert!(evicted.read(0, 512).is_err());
    served.assert_refuses(2);
    assert_says(&stack.run("disk evict web").ok(), &["no client"]);
    stack.kill("router");
    served.assert_refuses(2);
    assert_eq!(served.writer(3).read(0, 512).unwrap(), [3; 512]);
    assert_says(&stack.run("disk evict a").fails(2), &["no [disk.a]"]);
}

#[test]
fn a_shared_disk_takes_several_writers_and_keeps_one_when_that_ends() {
    let served = Served::new(&["disk.web.shared = true"]);
    let mut writers = [served.writer(2), served.writer(3)];
    served.stack.vhost("web.vhost").write(0, &[1; 512]).unwrap();
    assert_says(&served.stack.run("disk evict web").fails(1), &["is shared"]);
    served.stack.unset("disk.web.shared");
    served.stack.run("reload").ok();
    assert_eq!(writers.iter_mut().flat_map(|it| it.write(0, &[9; 512])).count(), 1);
}

/// A QEMU with the disk, which waits for its monitor's commands.
fn paused_vm(stack: &Stack, reconnect: &str) -> Process {
    let mut qemu = stack
        .tool("qemu-system-x86_64 -accel tcg -nodefaults -display none -S -monitor stdio")
        .args(
            "-machine q35,memory-backend=ram -object memory-backend-memfd,id=ram,size=64M,share=on",
        )
        .args(&format!("-chardev socket,id=web,path=web.vhost{reconnect}"))
        .args("-device vhost-user-blk-pci,chardev=web")
        .spawn();
    qemu.prints("the monitor", |out| out.contains("(qemu)"));
    qemu
}

fn wait_for_a_saved_claim(stack: &Stack) {
    wait_until("the device to start", || {
        let mut files = std::fs::read_dir(stack.path("run")).unwrap().flatten();
        files.any(|file| file.path().extension().is_some_and(|it| it == "claim"))
    });
}

#[test]
#[ignore = "needs QEMU 9.2"]
fn a_second_vm_is_refused_at_once_even_while_the_first_has_not_reconnected() {
    let mut stack = started(small(&[]));
    let mut first = paused_vm(&stack, ",reconnect-ms=200");
    // The firmware starts the device, and so QEMU asks for a record of its requests.
    first.tell("cont");
    wait_for_a_saved_claim(&stack);
    let holder = format!("process {}", first.pid());
    wait_for_client(&stack, &holder);
    let assert_is_kept = |stack: &Stack| {
        assert_says(&paused_vm(stack, ",reconnect-ms=200").wait().fails(1), &["vhost-user-blk"]);
        assert_refused(stack.nbd("web.nbd").write(0, &[1; 512]));
    };
    assert_is_kept(&stack);
    stack.wait_for_log(&[&format!("{holder} over vhost-user has the disk")]);
    first.signal(Signal::STOP);
    stack.kill("router");
    assert_is_kept(&stack);
    let config = String::from_utf8(stack.read("vblk.toml")).unwrap();
    stack.unset("disk.web");
    stack.set("disk.renamed = { on = 'a', vhost_user = 'web.vhost', nbd = 'web.nbd' }");
    stack.restart();
    assert_is_kept(&stack);
    stack.write("vblk.toml", config);
    stack.restart();
    assert_is_kept(&stack);
    first.signal(Signal::CONT);
    wait_until("it to be back", || !stack.node("web")["client"].to_string().contains("yet"));

    stack.run("disk evict web").ok();
    let is_refused = format!("refused {holder}: it has been evicted");
    stack.wait_for_log(&[&is_refused]);
    drop(stack.stop(Signal::KILL));
    stack.up();
    stack.wait_for_log(&[&is_refused]);
    drop(first);
    let mut second = paused_vm(&stack, "");
    wait_for_client(&stack, &format!("process {}", second.pid()));
    // A process that has ended needs no time to reconnect.
    second.signal(Signal::STOP);
    stack.kill("router");
    drop(second);
    stack.nbd("web.nbd").write(0, &[1; 512]).unwrap();
}

#[test]
#[ignore = "needs nbdcopy"]
fn processes_on_loopback_are_told_apart_and_one_may_have_many_connections() {
    let served = Served::new(&[]);
    let (stack, uri, data) =
        (&served.stack, format!("nbd://{}", served.address), noise(1, 8 * MIB));
    stack.write("image", &data);
    let copy = || stack.tool("nbdcopy --connections=4 --threads=4 image").arg(&uri).run();
    let holder = served.writer(1);
    assert_says(&copy().fails(1), &["not permitted"]);
    drop(holder);
    copy().ok();
    assert!(served.nbd(1).read(0, data.len()).unwrap() == data);
}

#[test]
#[ignore = "needs QEMU 9.2"]
fn no_command_replaces_the_data_of_a_vm_that_is_going_to_reconnect() {
    let mut stack = started(small(&[crate::SNAP]));
    stack.run("snap create pool/web@old").ok();
    let mut vm = paused_vm(&stack, ",reconnect-ms=200");
    vm.tell("cont");
    wait_for_a_saved_claim(&stack);
    vm.signal(Signal::STOP);
    let refusal = [&*format!("process {}", vm.pid()), "will reconnect"];
    stack.down();
    for command in ["snap rollback pool/web@old", "format pool --yes"] {
        assert_says(&stack.run(command).fails(1), &refusal);
    }
    stack.up();
    assert_says(&stack.run("snap rollback pool/web@old").fails(1), &refusal);
    stack.set("disk.web.on = 'pool/web@old'");
    assert_says(&stack.run("reload").fails(1), &refusal);
    drop(vm);
    stack.run("snap rollback pool/web@old").ok();
}
