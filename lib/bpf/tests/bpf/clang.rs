//! Real C. The programs in `c/` must give what they give when gcc compiles them for this processor.
//!
//! `CLANG` names another compiler than `clang`. From version 18 on, `-mcpu=v4` is tested as well.

use std::fs::{self, File};
use std::path::Path;
use std::process::Command;

use crate::{Rig, refusal};

const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/bpf/c");
const RUNS: usize = 300;

fn output(command: &mut Command) -> Vec<u8> {
    let output = command.output().unwrap_or_else(|why| panic!("{command:?}: {why}"));
    assert!(output.status.success(), "{command:?}: {}", String::from_utf8_lossy(&output.stderr));
    output.stdout
}

fn clang() -> Command {
    let mut clang = Command::new(std::env::var_os("CLANG").unwrap_or("clang".into()));
    clang.args(["-target", "bpf", "-ffreestanding", "-O2", "-c", "-o", "-"]);
    clang
}

fn compile(source: &str, flags: &[&str]) -> Vec<u8> {
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    fs::write(&file, source).unwrap();
    output(clang().args(flags).arg(file.path()))
}

fn contexts() -> Vec<[u8; 64]> {
    let mut rng = fastrand::Rng::with_seed(1);
    let mut word = || {
        let number = rng.u64(..) >> if rng.bool() { 0 } else { rng.u32(..64) };
        if rng.bool() { number } else { !number }.to_le_bytes()
    };
    (0..RUNS).map(|_| [(); 8].map(|()| word()).as_flattened().try_into().unwrap()).collect()
}

/// For each context, what it has become and then the result.
fn native(source: &Path, define: &str) -> Vec<u8> {
    let dir = tempfile::tempdir().unwrap();
    let (program, input) = (dir.path().join("program"), dir.path().join("input"));
    let main = Path::new(SOURCES).join("native.c");
    output(Command::new("gcc").args(["-O1", define, "-o"]).args([&program, source, &main]));
    fs::write(&input, contexts().as_flattened()).unwrap();
    output(Command::new(program).stdin(File::open(input).unwrap()))
}

fn agrees_with_gcc(name: &str) {
    let source = Path::new(SOURCES).join(name);
    let has_v4 = clang().args(["-mcpu=v4", "-xc", "/dev/null"]).output().unwrap().status.success();
    for version in 1..=3 + u8::from(has_v4) {
        let (cpu, define) = (format!("-mcpu=v{version}"), format!("-DCPU={version}"));
        let expected = native(&source, &define);
        assert_eq!(expected.len(), RUNS * 72);
        let split = "-O2 -ffunction-sections -fdata-sections";
        for flags in ["-O0", "-O1 -fcommon", "-O2", "-O2 -g", "-Os", split] {
            let object = output(clang().args([&cpu, &define]).args(flags.split(' ')).arg(&source));
            let mut rig = Rig::load(&object);
            for (run, (context, expected)) in contexts().iter().zip(expected.chunks(72)).enumerate()
            {
                rig.context = *context;
                let value = rig.value().to_le_bytes();
                assert_eq!(
                    [&rig.context[..], &value].concat(),
                    expected,
                    "{cpu} {flags}, run {run}"
                );
            }
        }
    }
}

#[test]
#[ignore = "needs clang"]
fn arithmetic_agrees_with_gcc() {
    agrees_with_gcc("arithmetic.c");
}

#[test]
#[ignore = "needs clang"]
fn calls_agree_with_gcc() {
    agrees_with_gcc("calls.c");
}

#[test]
#[ignore = "needs clang"]
fn globals_agree_with_gcc() {
    agrees_with_gcc("globals.c");
}

#[test]
#[ignore = "needs clang"]
fn atomics_agree_with_gcc() {
    agrees_with_gcc("atomics.c");
}

#[test]
#[ignore = "needs clang"]
fn index_does_not_run_from_one_static_into_the_next() {
    let source = "static volatile long one[2], two[2]; const unsigned long version = 3;
        long entry(long *index) { return one[index[0]] + two[index[1]]; }";
    let mut rig = Rig::load(&compile(source, &[]));
    assert_eq!(rig.program.constant("version"), Some(3));
    for (field, name) in [(8, "two"), (0, "one")] {
        rig.context[field] = 2;
        let why = format!("it reads 8 bytes at offset 16 of the map `{name}`, which has 16");
        assert_eq!(rig.run().unwrap_err().why, why);
        rig.context[field] = 0;
    }
}

#[test]
#[ignore = "needs clang"]
fn instructions_are_numbered_within_their_section() {
    let source = "__attribute__((noinline)) long get(long *p) { return p[8]; }
        __attribute__((section(\"other\"))) long entry(long *p) { return get(p) + 1; }";
    let mut rig = Rig::load(&compile(source, &[]));
    assert!(rig.trap().starts_with("instruction 0 in `get` (r0 = *(u64 *)(r1 + 64)): "));
    assert_eq!(rig.program.describe(2), "instruction 0 in `entry` (call -1 <get>)");
}

#[test]
#[ignore = "needs clang"]
fn usual_mistakes_are_explained() {
    let good = "long entry(void) { return 0; }";
    for (source, flags, why) in [
        (good, &["-target", "x86_64-linux-gnu"][..], "it was compiled for x86-64, not for BPF"),
        (good, &["-target", "i386-linux-gnu"], "it was compiled for x86, not for BPF"),
        (good, &["-target", "bpfeb"], "it is big-endian BPF"),
        (good, &["-emit-llvm"], "it is LLVM bitcode"),
        (good, &["-S"], "it is text"),
        ("static long entry(void) { return 0; }", &[], "no function `entry`"),
        ("__attribute__((used)) static long entry(void) { return 0; }", &[], "must not be static"),
        ("long entry(long (*f)(void)) { return f(); }", &[], "(callx r1): calls through a pointer"),
        (
            "static long (*now)(void) = (void *)5; long entry(void) { return now(); }",
            &[],
            "by number",
        ),
        ("long entry(void) { return 0; } void *table = entry;", &[], "the address of code"),
    ] {
        let found = refusal(&compile(source, flags));
        assert!(found.contains(why), "{found}");
    }
}
