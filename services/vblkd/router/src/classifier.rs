//! A user's eBPF program, and what `classifiers/vblk.h` promises it.

use std::cell::{Cell, RefCell};

use vblk_bpf::{Exit, Machine, Map, Program, Trap};
use vblk_os::Words;
use vblk_ring::{Leg, Legs, MAX_LEGS, Op, Status};
use zerocopy::{FromBytes, IntoBytes};

use crate::edge::Edge;

const HELPERS: [&str; 2] = ["vblk_send", "vblk_send_as"];
const SEND: usize = 0;
const STATUSES: [Status; 5] =
    [Status::Ok, Status::Io, Status::NoSpace, Status::Invalid, Status::ReadOnly];
const FORWARD: u32 = 256;
const CALL_AGAIN: u32 = 257;
const WITHOUT_DATA: [Op; 3] = [Op::Discard, Op::Zero, Op::Unmap];

/// For one request, over all of its calls.
pub(crate) const INSTRUCTIONS: u32 = 10_000;
const HOPS: u32 = 8;

/// `struct vblk_request`.
#[derive(Clone, Copy, Default, FromBytes, IntoBytes)]
#[repr(C)]
pub(crate) struct View {
    pub op: u32,
    pub hop: u32,
    pub offset: u64,
    pub len: u64,
    pub disk_size: u64,
    pub nodes: u32,
    pub status: u32,
    pub statuses: [u8; MAX_LEGS],
    pub reserved: u32,
    pub feedback: [u64; 4],
    pub saved: [u64; 4],
}

pub(crate) enum Verdict {
    Done(Status),
    Send { op: Op, legs: Legs, again: bool },
}

pub struct Classifier {
    program: Program,
    /// Zero for none.
    pub(crate) boundary: u64,
    maps: Vec<Words>,
    machine: RefCell<Machine>,
    /// It has broken a rule, and is not run again.
    pub(crate) is_stopped: Cell<bool>,
}

impl Classifier {
    /// Checks an object. It needs [`Self::with_maps`] before it can run.
    pub fn load(object: &[u8]) -> Result<Self, String> {
        let program = Program::load(object, "classify", &HELPERS).map_err(|it| it.to_string())?;
        let boundary = program.constant("vblk_boundary");
        if let Some(bytes) = boundary.filter(|it| !it.is_power_of_two() || *it < 4096) {
            return Err(format!("its boundary, {bytes}, is not a power of two of 4096 or more"));
        }
        Ok(Self {
            program,
            boundary: boundary.unwrap_or(0),
            maps: Vec::new(),
            machine: RefCell::default(),
            is_stopped: Cell::new(false),
        })
    }

    pub fn maps(&self) -> &[Map] {
        self.program.maps()
    }

    /// Gives it the memory of each of [`Self::maps`], exactly as long as that.
    #[must_use]
    pub fn with_maps(self, maps: Vec<Words>) -> Self {
        Self { maps, ..self }
    }

    /// Calls it for a request of the kind `op`. An error names the instruction.
    #[inline]
    pub(crate) fn run(
        &self,
        op: Op,
        view: &mut View,
        nodes: &[Option<Edge>],
        budget: &mut u32,
    ) -> Result<Verdict, String> {
        let View { hop, len, .. } = *view;
        let mut legs = Legs::default();
        let mut sent_as = op;
        let helper = |helper, [first, offset, ..]: [u64; 5]| {
            // C leaves the upper half of a 32-bit argument undefined.
            let first = first & 0xffff_ffff;
            if helper == SEND {
                legs.push(leg(nodes, &legs, op, first, offset, len)?);
            } else {
                let new = WITHOUT_DATA.into_iter().find(|it| *it as u64 == first && !op.has_data());
                sent_as = new.ok_or("only a discard, zero or unmap can become one of those")?;
            }
            Ok(0)
        };
        let mut machine = self.machine.borrow_mut();
        let exit = machine.run(&self.program, view.as_mut_bytes(), &self.maps, budget, helper);
        exit.and_then(|Exit { value, at }| {
            verdict((value & 0xffff_ffff) as u32, hop, sent_as, legs)
                .map_err(|why| Trap { at, why })
        })
        .map_err(|Trap { at, why }| format!("{}: {why}", self.program.describe(at)))
    }
}

#[inline]
fn leg(
    nodes: &[Option<Edge>],
    earlier: &Legs,
    op: Op,
    node: u64,
    offset: u64,
    len: u64,
) -> Result<Leg, String> {
    let Some(child) = u8::try_from(node).ok().filter(|it| usize::from(*it) < nodes.len()) else {
        return Err(format!("it sends a request to node {node}, and `on` lists {}", nodes.len()));
    };
    match nodes[usize::from(child)] {
        _ if op == Op::Read && !earlier.is_empty() => Err("it sends a read to two nodes".into()),
        _ if earlier.len() == MAX_LEGS => Err(format!("it sends to more than {MAX_LEGS} nodes")),
        Some(edge) if edge.stops(op, offset, len) == Some(Status::Invalid) => Err(format!(
            "it sends {len} bytes at offset {offset} to node {node}, which has {} bytes in blocks of {}",
            edge.size, edge.block_size
        )),
        _ => Ok(Leg { child, offset }),
    }
}

#[inline]
fn verdict(value: u32, hop: u32, op: Op, legs: Legs) -> Result<Verdict, String> {
    match (STATUSES.get(value as usize), value, legs.is_empty()) {
        (Some(status), _, true) => Ok(Verdict::Done(*status)),
        (Some(_), _, false) => Err("it returns a status after vblk_send".into()),
        (_, FORWARD | CALL_AGAIN, true) => Err("it has not called vblk_send".into()),
        (_, FORWARD | CALL_AGAIN, _) if hop >= HOPS => {
            Err(format!("it sends one request on more than {HOPS} hops"))
        }
        (_, FORWARD | CALL_AGAIN, _) => Ok(Verdict::Send { op, legs, again: value == CALL_AGAIN }),
        _ => Err(format!("it returns {}, which is no verdict", value.cast_signed())),
    }
}
