//! What a copy of this program does as a user's function. It can read no file and has no
//! environment, and two copies must differ under one config, so the part is in its bytes.

use std::hint::black_box;
use std::path::PathBuf;
use std::{env, fs, process, thread};

use serde::{Deserialize, Serialize};
use serde_json::json;
use vblk_function::{Call, Context, Extent, Function, Legs, Offer, Op, Reply, Start, Status};
use vblk_testkit::Stack;

#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
pub enum Part {
    /// Stores each byte exclusive-or its argument.
    Scrambles,
    /// The others that use the kit change data too, but for this one.
    Maps,
    Refuses,
    CrashesAsItOpens,
    HangsAsItOpens,
    CrashesAtACall,
    OpensALibrary,
    Sleeps,
    Babbles,
    IsFromTheFuture,
    Trespasses {
        folder: PathBuf,
        supervisor: i32,
    },
}

/// A mark to find it by, and then room for a part as JSON.
static SLOT: [u8; 512] = {
    let mut slot = [b' '; 512];
    slot.split_at_mut(MARK).0.copy_from_slice(b"its part follows");
    slot
};
const MARK: usize = 16;

fn part() -> Option<Part> {
    serde_json::from_slice(&black_box(&SLOT)[MARK..]).ok()
}

/// Replaces a file as a package manager does.
pub fn install(stack: &Stack, name: &str, part: &Part) {
    let mut program = fs::read(env::current_exe().unwrap()).unwrap();
    let at = memchr::memmem::find(&program, black_box(&SLOT)).unwrap() + MARK;
    let part = serde_json::to_vec(part).unwrap();
    program[at..][..SLOT.len() - MARK][..part.len()].copy_from_slice(&part);
    // Not written in place: a child of another test could hold it open, and then it cannot be run.
    stack.write("draft", program);
    stack.tool("install draft new").ok();
    stack.rename("new", name);
}

/// Does not return in a copy.
pub fn play() {
    let link = || vblk_os::process::attach("test").unwrap();
    match part() {
        None => return,
        Some(Part::Sleeps) => {}
        Some(Part::Babbles) => drop(rustix::io::write(std::io::stdin(), b"Hello, world!\n")),
        Some(Part::IsFromTheFuture) => link().send(&json!({"vblk_function": 999}), &[]).unwrap(),
        Some(Part::Trespasses { folder, supervisor }) => {
            crate::trespass::attempt(&folder, supervisor);
            process::exit(0);
        }
        Some(Part::Maps) => vblk_function::main::<Actor<false>>(),
        Some(_) => vblk_function::main::<Actor<true>>(),
    }
    loop {
        thread::park();
    }
}

struct Actor<const CHANGES_DATA: bool> {
    mask: u8,
    crashes: bool,
}

impl<const CHANGES_DATA: bool> Function for Actor<CHANGES_DATA> {
    type Settings = [String; 1];
    const CHANGES_DATA: bool = CHANGES_DATA;

    async fn open(cx: Context, start: Start, [mask]: [String; 1]) -> anyhow::Result<(Self, Offer)> {
        match part() {
            Some(Part::Refuses) => anyhow::bail!("it will not"),
            Some(Part::CrashesAsItOpens) => panic!("it cannot"),
            Some(Part::HangsAsItOpens) => loop {
                thread::park();
            },
            Some(Part::OpensALibrary) => drop(fs::File::open("/etc/ld.so.cache")),
            _ => {}
        }
        let child = start.children[0].geometry.clone().map_err(anyhow::Error::msg)?;
        cx.lease_reads(Extent { export: 0, offset: 0, len: child.size }, Legs::one(0, 0));
        let crashes = part() == Some(Part::CrashesAtACall);
        Ok((Self { mask: mask.parse()?, crashes }, Offer::of(child)))
    }

    async fn serve(&self, call: &Call) -> Reply {
        assert!(!self.crashes, "it cannot");
        let outcome = call.outcome.map(|outcome| outcome.status());
        if CHANGES_DATA
            && matches!((call.op, outcome), (Op::Write, None) | (Op::Read, Some(Status::Ok)))
        {
            call.transform(|from, to| {
                to.iter_mut().zip(from).for_each(|(to, from)| *to = from ^ self.mask)
            });
        }
        outcome.map_or(Reply::Route(Legs::one(0, call.extent.offset)), Reply::Done)
    }
}
