//! NBD and NVMe/TCP connections outlive a router that is killed or stopped. No client here ever
//! reconnects, so a dropped connection fails the test, as does a lost, torn or doubled reply.

mod load;
mod nbd;
mod nvme;

use std::net::{Ipv4Addr, SocketAddr, TcpStream};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use vblk_testkit::{MIB, Machine, Nbd, Stack, assert_same, noise, reserve_port, wait_until};

use self::load::Load;
use crate::nvme_guest::over_tcp;
use crate::{stack, started};

/// A disk for each kind of endpoint. The first has a function below it.
fn three_disks() -> (Stack, [SocketAddr; 2], [OwnedFd; 2]) {
    let [(nbd, first), (nvme, second)] = [reserve_port(), reserve_port()];
    let stack = stack(&format!(
        "file.a = {{ path = 'a.img', size = '64M' }}
        file.b = {{ path = 'b.img', size = '32M' }}
        file.c = {{ path = 'c.img', size = '32M' }}
        snap.pool = {{ on = 'a', volumes = {{ web = '32M' }} }}
        disk.unix = {{ on = 'pool/web', nbd = 'unix.nbd' }}
        disk.tcp = {{ on = 'b', nbd = '{nbd}' }}
        disk.nvme = {{ on = 'c', nvme_tcp = '{nvme}' }}"
    ));
    (started(stack), [nbd, nvme], [first, second])
}

/// Kills the router at a random instant, and sometimes its successor while that takes over.
fn kill_at_random(stack: &Stack, rng: &mut Rng) {
    thread::sleep(Duration::from_micros(rng.u64(..20_000)));
    stack.kill("router");
    if rng.u8(..3) == 0 {
        stack.kill("router");
    }
}

/// Repeats `work` on another thread for as long as `harm` takes, and at least once.
fn throughout(work: impl Fn() + Sync, harm: impl FnOnce()) {
    /// Stops the work even if the harm panics.
    struct Stop<'a>(&'a AtomicBool);
    impl Drop for Stop<'_> {
        fn drop(&mut self) {
            self.0.store(true, Relaxed);
        }
    }
    let is_over = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            work();
            while !is_over.load(Relaxed) {
                work();
            }
        });
        let _stop = Stop(&is_over);
        harm();
    });
}

#[test]
fn pipelined_clients_outlive_kills_a_stop_and_an_upgrade() {
    let (mut stack, [nbd_address, nvme_address], _reserved) = three_disks();
    let unix = UnixStream::connect(stack.path("unix.nbd")).unwrap();
    let tcp = TcpStream::connect(nbd_address).unwrap();
    let said = stack.supervisor().stdout();
    let nqn = said.split_whitespace().find(|word| word.starts_with("nqn.")).unwrap();
    let loads = [
        Load::start(nbd::Client::new(unix.into()), 1),
        Load::start(nbd::Client::new(tcp.into()), 2),
        Load::start(nvme::Host::new(nvme_address, nqn), 3),
    ];
    let advance = || loads.iter().for_each(|load| load.advance(20));
    let mut rng = Rng::with_seed(4);
    for _ in 0..12 {
        advance();
        kill_at_random(&stack, &mut rng);
    }
    advance();
    stack.freeze("router");
    advance();
    stack.run("restart router").ok();
    advance();
    loads.into_iter().for_each(Load::finish);
    stack.down();
}

#[test]
fn handshakes_outlive_kills() {
    let (stack, [address, _], _reserved) = three_disks();
    let visit = || {
        let tcp = Nbd::connect_tcp(Ipv4Addr::LOCALHOST, address, "").unwrap();
        for mut client in [tcp, stack.nbd("unix.nbd")] {
            assert_eq!(client.read(0, 512).unwrap(), [0; 512]);
        }
    };
    let mut rng = Rng::with_seed(5);
    throughout(visit, || (0..4).for_each(|_| kill_at_random(&stack, &mut rng)));
}

#[test]
#[ignore = "needs nbdcopy"]
fn nbdcopy_outlives_kills() {
    let (stack, [address, _], _reserved) = three_disks();
    let round_trip = || {
        let data = noise(fastrand::u64(..), 32 * MIB);
        stack.write("in.img", &data);
        let [unix, tcp] = ["nbd+unix:///?socket=unix.nbd".into(), format!("nbd://{address}")];
        stack.tool(&format!("nbdcopy --request-size=4096 in.img {unix}")).ok();
        stack.tool(&format!("nbdcopy --request-size=4194304 {unix} {tcp}")).ok();
        stack.tool(&format!("nbdcopy {tcp} out.img")).ok();
        assert_same(&stack.read("out.img"), &data, "the copy");
    };
    let mut rng = Rng::with_seed(6);
    let kill_under_load = || {
        wait_until("the first request", || stack.calls("pool") > 0);
        (0..4).for_each(|_| kill_at_random(&stack, &mut rng));
    };
    throughout(round_trip, kill_under_load);
}

#[test]
#[ignore = "needs QEMU, a guest kernel and nvme-cli"]
fn a_guest_on_nbd_and_nvme_tcp_outlives_a_killed_and_a_stopped_router() {
    let (mut stack, [_, address], _reserved) = three_disks();
    let (attach, network) = over_tcp(&mut stack, address.port());
    let url = format!("nbd+unix:///?socket={}", stack.path("unix.nbd").display());
    let drive = format!("-drive file={url},if=virtio,format=raw,rerror=report,werror=report");
    // With Linux's own 5 s between keep-alives, a busy host could make the pause too long.
    let attach = format!("attach() {{ {attach} --keep-alive-tmo 30; }}");
    let mut guest = Machine {
        script: &format!("{attach}\n{}", include_str!("takeover_streams/guest.sh")),
        // ext4 brings the CRC that the digests need.
        modules: &["ext4", "nvme-tcp", "virtio_net"],
        programs: &["nvme"],
        qemu_args: &format!("{network} {drive}"),
        cpus: 1,
        ..Machine::default()
    }
    .boot();
    let controller = guest.hear("controller");
    // QEMU cannot reconnect to a socket that has no name.
    stack.rename("unix.nbd", "gone.nbd");
    let harms: [&dyn Fn(); 3] =
        [&|| stack.kill("router"), &|| stack.freeze_and_kill("router"), &|| stack.freeze("router")];
    for harm in harms {
        guest.hear_more("verified-vda", 1);
        guest.hear_more("verified-nvme0n1", 1);
        harm();
    }
    guest.tell("stop");
    assert_eq!(guest.hear("still"), controller);
    guest.finish();
}
