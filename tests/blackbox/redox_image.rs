//! What a Linux host does for Redox: the cookbook's files, the initfs, and the drives of a root.
//! The images here boot nothing; `tests/redox` boots real ones.

use std::fs;
use std::path::Path;

use vblk_image::drive::{self, Boot};
use vblk_image::{FileSystem, INITFS, Initfs, KERNEL};
use vblk_testkit::{MIB, Outcome, Process, Stack, assert_same, noise};

use crate::VBLK;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
const OF_BASE: [&str; 6] = [
    "bin/pcid-spawner",
    "bin/redoxfs",
    "lib/pcid.d/initfs.toml",
    "lib/init.d/40_drivers.target",
    "lib/init.d/50_rootfs.service",
    "lib/init.d/ramfs@.service",
];

fn program() -> Vec<u8> {
    [b"\x7fELF", &noise(1, 100_000)[..]].concat()
}

/// Makes `redox.img`, whose initfs has these files. Each holds its own name.
fn with_image(of_base: &[&str]) -> Stack {
    let stack = Stack::new(VBLK, "");
    let mut initfs = Initfs::with_folders(&["bin", "lib", "lib/pcid.d", "lib/init.d"]).unwrap();
    of_base.iter().for_each(|path| initfs.add(path, path.as_bytes()).unwrap());
    let (initfs, program) = (initfs.into_bytes().unwrap(), program());
    let files = [(KERNEL, &b"kernel"[..]), (INITFS, &initfs), ("usr/bin/vblk", &program)];
    vblk_image::make(&stack.path("redox.img"), &files, 12 << 20).unwrap();
    stack.write("passphrase", "sésame\r\n");
    stack
}

fn vblk(stack: &Stack, args: &str) -> Outcome {
    Process::spawn(stack.command(args).current_dir(stack.dir())).wait()
}

#[test]
fn initfs_gains_vblk_once_and_keeps_all_that_it_had() {
    let stack = with_image(&OF_BASE);
    let image = stack.path("redox.img");
    vblk_image::add_driver(&image).unwrap();
    let initfs =
        Initfs::parse(FileSystem::open(&image, false).unwrap().read(INITFS).unwrap()).unwrap();
    assert_eq!(initfs.read("bin/vblk").unwrap(), Some(&program()[..]));
    assert!(initfs.has("lib/pcid.d/10_vblk.toml").unwrap());
    OF_BASE.iter().for_each(|path| assert_eq!(initfs.read(path).unwrap(), Some(path.as_bytes())));
    stack.unchanged_by(|| vblk_image::add_driver(&image).unwrap());
}

#[test]
fn redox_that_has_changed_is_refused_and_left_alone() {
    let stack = with_image(&OF_BASE[1..]);
    let error =
        stack.unchanged_by(|| vblk_image::add_driver(&stack.path("redox.img"))).unwrap_err();
    assert!(error.to_string().contains("has no bin/pcid-spawner"), "{error}");

    let whole = Initfs::with_folders(&["bin"]).unwrap().into_bytes().unwrap();
    for at in [0, 11, 12, 25] {
        let mut changed = whole.clone();
        changed[at] ^= 0x40;
        assert!(Initfs::parse(changed).is_err(), "byte {at}");
    }
}

#[test]
#[ignore = "needs sfdisk"]
fn either_drive_of_a_root_has_the_whole_file_system_under_its_passphrase() {
    let mut stack = with_image(&OF_BASE);
    let said = vblk(&stack, "root create redox.img a.img b.img --key-file passphrase").ok();
    assert!(said.contains("room for 3 snapshots"), "{said}");
    let system = drive::system_partition(&stack.open("redox.img")).unwrap();
    let [start, end] = [system.start, system.end].map(|it| usize::try_from(it).unwrap());
    let expected = stack.read_at("redox.img", start, end - start);

    vblk(&stack, "root add-drive b.img new.img").ok();
    for (args, phrase) in
        [("new.img b.img", "new.img has no whole copy"), ("a.img b.img", "b.img has a whole copy")]
    {
        let outcome = stack.unchanged_by(|| vblk(&stack, &format!("root add-drive {args} --yes")));
        assert!(outcome.fails(1).contains(phrase));
    }
    let (boot, size) = Boot::of_drive(&stack.open("a.img")).unwrap();
    let offset = boot.leg_start();
    let boot_part =
        |drive| stack.read_at(drive, 2 * MIB, usize::try_from(offset).unwrap() - 2 * MIB);
    assert_same(&boot_part("new.img"), &boot_part("a.img"), "the boot file system");
    assert!(memchr::memmem::find(&boot_part("a.img"), b"RedoxFS\0") == Some(0));

    stack.write("key", "sésame");
    for drive in ["a.img", "b.img"] {
        assert!(stack.tool("sfdisk --verify").arg(drive).ok().contains("No errors detected"));
        stack.configure(&format!(
            "file = {{ drive.path = '{drive}', missing.path = 'missing' }}
            slice.leg = {{ on = 'drive', offset = {offset}, size = {size} }}
            mirror.drives.on = ['leg', 'missing']
            snap.pool.on = 'drives'
            crypt.secret = {{ on = 'pool/root', key_file = 'key' }}
            disk.root = {{ on = 'secret', nbd = 'root.nbd' }}"
        ));
        stack.run("mirror force drives leg --yes").ok();
        stack.up();
        assert_same(&stack.nbd("root.nbd").read_all().unwrap(), &expected, drive);
        stack.down();
        fs::remove_file(stack.path("vblk.record")).unwrap();
    }
}

#[test]
fn root_that_cannot_be_made_changes_no_drive() {
    let stack = with_image(&OF_BASE);
    stack.write("used.img", noise(2, 64 * MIB));
    stack.write("small.img", noise(3, MIB));
    stack.write("lines", "two\nlines\n");
    stack.write("empty", "\n");
    let image = stack.read("redox.img");
    stack.write("cut.img", &image[..image.len() - 2 * MIB]);
    let cases = [
        ("cut.img used.img new.img --yes --key-file passphrase", "it has been cut short"),
        ("redox.img used.img new.img --yes --key-file empty", "the passphrase is empty"),
        ("redox.img used.img new.img --yes --size 1G", "used.img exists, and has 64 MiB"),
        ("redox.img used.img new.img --key-file passphrase", "nothing was changed"),
        ("redox.img used.img ./used.img --yes", "are the same"),
        ("redox.img new.img ./new.img --yes", "are the same"),
        ("redox.img redox.img new.img --yes", "are the same"),
        ("redox.img used.img small.img --yes", "small.img has 1 MiB, and this image needs"),
        ("redox.img used.img nowhere/new.img --yes", "its folder does not exist"),
        ("redox.img used.img /dev/nvme99n1 --yes", "there is no such device"),
        ("redox.img used.img new.img --yes --key-file lines", "must be one line"),
        ("redox.img used.img new.img --yes", "give --key-file"),
        ("used.img a.img b.img", "used.img cannot be used: it has no GPT"),
    ];
    for (args, phrase) in cases {
        let outcome = stack.unchanged_by(|| vblk(&stack, &format!("root create {args}")));
        assert!(
            outcome.code != Some(0) && outcome.stderr.contains(phrase),
            "{args}: {}",
            outcome.stderr
        );
    }
}

#[test]
#[ignore = "needs git"]
fn install_script_fills_a_redox_checkout_and_refuses_another_folder() {
    let stack = Stack::new(VBLK, "");
    let install = || {
        Process::spawn(
            std::process::Command::new(Path::new(SOURCE).join("cookbook/install")).arg(stack.dir()),
        )
        .wait()
    };
    assert!(stack.unchanged_by(install).fails(1).contains("is no Redox checkout"));

    ["mk", "config"].into_iter().for_each(|folder| fs::create_dir(stack.path(folder)).unwrap());
    stack.write("Makefile", "all: $(BUILD)/harddrive.img\n");
    stack.write("mk/qemu.mk", "qemu: qemu-deps\n");
    stack.write("mk/config.mk", "HOST_CARGO=cargo\n");
    stack.write("config/minimal.toml", "[packages]\n");
    install().ok();
    stack.write("config/vblk.toml", "edited");
    install().ok();
    assert_eq!(stack.read("config/vblk.toml"), b"edited");
    let recipes = stack.tool("find recipes -name recipe.toml").ok();
    let mut recipes: Vec<_> = recipes.lines().collect();
    recipes.sort_unstable();
    assert_eq!(recipes, ["recipes/wip/vblk-rvvm/recipe.toml", "recipes/wip/vblk/recipe.toml"]);
    assert!(stack.path("recipes/wip/vblk/source/Cargo.lock").exists());

    let copy = std::process::Command::new(stack.path("recipes/wip/vblk/source/cookbook/install"));
    let from_the_copy = stack.unchanged_by(|| Process::spawn({ copy }.arg(stack.dir())).wait());
    assert!(from_the_copy.fails(1).contains("must be a git checkout of vblk"));

    assert_eq!(stack.read("GNUmakefile"), b"include Makefile\ninclude mk/vblk.mk\n");
    stack.write("GNUmakefile", "someone else's\n");
    assert!(install().fails(1).contains("is not ours"));
    stack.write("GNUmakefile", "someone else's\ninclude mk/vblk.mk\n");
    install().ok();
    assert!(stack.read("GNUmakefile").starts_with(b"someone"));
}
