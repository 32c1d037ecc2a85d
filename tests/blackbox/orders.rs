//! crypt, snap and mirror work in every order, as judged over NBD by fio, nbdcopy and qemu-img.

use std::fmt::Write;
use std::fs::File;
use std::os::unix::fs::FileExt;

use serde_json::Value;
use vblk_testkit::{KIB, MIB, Stack, assert_same, leg_size, noise};

use self::Layer::{Crypt, Mirror, Snap};
use crate::up;

const SIZE: usize = 32 * MIB;
const URI: &str = "nbd+unix:///?socket=disk.nbd";

#[derive(Clone, Copy)]
enum Layer {
    Crypt,
    Snap,
    Mirror,
}

/// Adds `layers`, top first, to the config, so that they offer `size` bytes; gives the name to put
/// in `on`. Each leg of a mirror gets its own copy of what is below, told apart by `leg`.
fn add(config: &mut String, layers: &[Layer], leg: &str, size: usize) -> String {
    let (kind, keys, volume) = match layers.split_first() {
        None => ("file", format!("path = 'file{leg}.img'\nsize = {size}"), ""),
        Some((Crypt, below)) => {
            let on = add(config, below, leg, size + 16 * MIB);
            let keys = "pbkdf = 'pbkdf2'\nallow_discards = true";
            ("crypt", format!("on = '{on}'\nkey_file = 'crypt{leg}.key'\n{keys}"), "")
        }
        Some((Snap, below)) => {
            let on = add(config, below, leg, size + 24 * MIB);
            ("snap", format!("on = '{on}'\nvolumes = {{ volume = {size} }}"), "/volume")
        }
        Some((Mirror, below)) => {
            let legs = ["-a", "-b"].map(|leg| add(config, below, leg, leg_size(size)));
            ("mirror", format!("on = {legs:?}"), "")
        }
    };
    writeln!(config, "[{kind}.{kind}{leg}]\n{keys}\n").unwrap();
    format!("{kind}{leg}{volume}")
}

/// Writes a file of data, holes and written zeros whose edges fall on odd sectors.
fn sparse_reference(stack: &Stack, name: &str, seed: u64) -> Vec<u8> {
    let file = File::create(stack.path(name)).unwrap();
    file.set_len(SIZE as u64).unwrap();
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut offset = 0;
    while offset < SIZE {
        let most = if rng.bool() { 16 * KIB } else { 2 * MIB };
        let len = (rng.usize(1..=most / 512) * 512).min(SIZE - offset);
        match rng.u8(..5) {
            0 | 1 => {}
            2 => file.write_all_at(&vec![0; len], offset as u64).unwrap(),
            _ => file.write_all_at(&noise(rng.u64(..), len), offset as u64).unwrap(),
        }
        offset += len;
    }
    stack.read(name)
}

/// Two connections of one process, each with its half of the disk.
fn fio(stack: &Stack, mode: &str) {
    let half = SIZE / 2;
    let report = stack
        .tool(&format!("fio --name=verify --ioengine=nbd --uri={URI} --output-format=json"))
        .args(&format!(
            "--thread --numjobs=2 --size={half} --offset_increment={half} --group_reporting"
        ))
        .args("--rw=randwrite --bssplit=512/20:4k/40:4608/20:68k/15:256k/5 --iodepth=16")
        .args("--verify=crc32c --verify_fatal=1 --verify_state_save=0")
        .args(mode)
        .ok();
    // The engine greets before the JSON starts.
    let report: Value = serde_json::from_str(&report[report.find('{').unwrap()..]).unwrap();
    let verified = report["jobs"][0]["read"]["io_bytes"].as_u64().unwrap();
    assert!(verified >= half as u64, "fio verified only {verified} bytes");
}

/// Asserts that what the disk reports as zeros is zeros in `image`, and gives how much that is.
fn mapped_zeros(stack: &Stack, image: &[u8]) -> usize {
    let map = stack.tool("qemu-img map -f raw --output=json").arg(URI).ok();
    let (mut offset, mut zeros) = (0, 0);
    for extent in serde_json::from_str::<Vec<Value>>(&map).unwrap() {
        assert_eq!(extent["start"], offset);
        let len = usize::try_from(extent["length"].as_u64().unwrap()).unwrap();
        if extent["zero"] == true {
            assert_same(&image[offset..][..len], &vec![0; len], &format!("the extent {extent}"));
            zeros += len;
        }
        offset += len;
    }
    assert_eq!(offset, SIZE);
    zeros
}

/// Asserts that every tool sees the reference file's bytes on the disk.
fn assert_holds(stack: &Stack, reference: &str, image: &[u8]) {
    stack.tool(&format!("qemu-img compare -f raw -F raw {reference} {URI}")).ok();
    stack.tool(&format!("qemu-img convert -f raw -O raw {URI} qemu.out")).ok();
    assert_same(&stack.read("qemu.out"), image, "qemu-img's copy");
    stack.tool(&format!("nbdcopy --connections=4 --threads=4 {URI} nbdcopy.out")).ok();
    assert_same(&stack.read("nbdcopy.out"), image, "nbdcopy's copy");
    // Without block status, so that what is reported as zeros is really read too.
    assert_same(&stack.nbd("disk.nbd").read_all().unwrap(), image, "a plain read");
    mapped_zeros(stack, image);
}

fn tools_agree(layers: [Layer; 3]) {
    let mut config = String::new();
    let top = add(&mut config, &layers, "", SIZE);
    let mut stack = up(&format!("{config}[disk.main]\non = '{top}'\nnbd = 'disk.nbd'\n"));
    // Without these, the tools would quietly take simpler paths than the ones under test.
    for feature in ["multi-conn", "structured-reply", "zero", "trim", "fua"] {
        stack.tool(&format!("nbdinfo --can {feature} {URI}")).ok();
    }

    let zeros = mapped_zeros(&stack, &stack.nbd("disk.nbd").read_all().unwrap());
    match layers[0] {
        Crypt => assert_eq!(zeros, 0, "under crypt, a hole reads as noise"),
        Snap => assert_eq!(zeros, SIZE, "a new volume is one hole"),
        Mirror => {}
    }

    fio(&stack, "");
    stack.restart();
    fio(&stack, "--verify_only");

    // Each copy lands on older data, so its holes have to be zeroed.
    let image = sparse_reference(&stack, "first.raw", 1);
    stack.tool(&format!("nbdcopy --connections=4 --threads=4 --flush first.raw {URI}")).ok();
    assert_holds(&stack, "first.raw", &image);

    let image = sparse_reference(&stack, "second.raw", 2);
    stack.tool(&format!("qemu-img convert -n -W -f raw -O raw second.raw {URI}")).ok();
    assert_holds(&stack, "second.raw", &image);
    stack.restart();
    assert_holds(&stack, "second.raw", &image);
    stack.down();
}

macro_rules! orders {
    ($($name:ident: $layers:expr,)*) => {$(
        #[test]
        #[ignore = "needs fio, nbdcopy and qemu-img"]
        fn $name() {
            tools_agree($layers);
        }
    )*};
}

orders! {
    tools_agree_on_crypt_snap_mirror: [Crypt, Snap, Mirror],
    tools_agree_on_crypt_mirror_snap: [Crypt, Mirror, Snap],
    tools_agree_on_snap_crypt_mirror: [Snap, Crypt, Mirror],
    tools_agree_on_snap_mirror_crypt: [Snap, Mirror, Crypt],
    tools_agree_on_mirror_crypt_snap: [Mirror, Crypt, Snap],
    tools_agree_on_mirror_snap_crypt: [Mirror, Snap, Crypt],
}
