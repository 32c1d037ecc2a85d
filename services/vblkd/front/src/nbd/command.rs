//! What a request asks of the router, and what its reply says. It does no I/O.

use std::ops::Range;

use vblk_ring::{Op, Status};
use zerocopy::IntoBytes;

use super::handshake::Terms;
use super::wire::command_flag::{DF, FUA, NO_HOLE, REQ_ONE};
use super::wire::{
    self, ChunkHeader, ErrorChunk, Extent, RequestHeader, SimpleReply, allocation, chunk, command,
    errno, len32,
};
use crate::{Disk, Request};

// A block status reply may cover less than was asked. The client then asks for the rest.
const MAX_STATUS_BYTES: u32 = 64 << 20;
const MAX_EXTENTS: usize = 1024;

#[derive(Clone, Copy)]
pub struct Failure {
    errno: u32,
    pub message: &'static str,
}

const fn invalid(message: &'static str) -> Failure {
    Failure { errno: errno::INVAL, message }
}

const READ_ONLY: Failure = Failure { errno: errno::PERM, message: "the disk is read-only" };

pub fn outcome(status: Status) -> Result<(), Failure> {
    Err(match status {
        Status::Ok => return Ok(()),
        Status::Io | Status::HasData => Failure { errno: errno::IO, message: "I/O error" },
        Status::NoSpace | Status::Full => Failure { errno: errno::NOSPC, message: "out of space" },
        Status::Invalid => invalid("the range is out of bounds or misaligned"),
        Status::ReadOnly => READ_ONLY,
    })
}

/// Returns the request without its token.
pub fn decode(header: &RequestHeader, terms: Terms, disk: &Disk) -> Result<Request, Failure> {
    let (flags, mut offset, mut len) = (header.flags.get(), header.offset.get(), header.len.get());
    let (op, own_flags) = match header.command.get() {
        command::READ => (Op::Read, if terms.structured { DF } else { 0 }),
        command::WRITE => (Op::Write, 0),
        command::FLUSH => (Op::Flush, 0),
        command::TRIM => (Op::Discard, 0),
        command::WRITE_ZEROES => (if flags & NO_HOLE != 0 { Op::Zero } else { Op::Unmap }, NO_HOLE),
        command::BLOCK_STATUS if terms.allocation => (Op::Holes, REQ_ONE),
        command::BLOCK_STATUS => return Err(invalid("base:allocation was not negotiated")),
        _ => return Err(invalid("the command is unknown")),
    };
    // "Command flags": FUA is to be accepted on every command.
    if flags & !(own_flags | FUA) != 0 {
        return Err(invalid("a flag does not apply to the command"));
    }
    if op == Op::Flush {
        (offset, len) = (0, 0);
    } else {
        check_range(op, offset, len, disk)?;
    }
    if op == Op::Holes {
        len = len.min(MAX_STATUS_BYTES);
    }
    let write_through = flags & FUA != 0 && op.writes();
    Ok(Request { token: 0, op, offset, len: len.into(), write_through, volatile: false })
}

/// The router checks most of this too, but "Error values" asks for finer answers than it gives.
fn check_range(op: Op, offset: u64, len: u32, disk: &Disk) -> Result<(), Failure> {
    if op.writes() && disk.read_only {
        Err(READ_ONLY)
    } else if len == 0 {
        Err(invalid("the length is zero"))
    } else if op.has_data() && len > wire::MAX_PAYLOAD {
        Err(invalid("the payload is larger than 32 MiB"))
    } else if offset.checked_add(len.into()).is_none_or(|end| end > disk.size) {
        let errno = if op.writes() && op != Op::Discard { errno::NOSPC } else { errno::INVAL };
        Err(Failure { errno, message: "the range ends beyond the disk" })
    } else {
        Ok(())
    }
}

/// Writes the whole reply, less the data that follows that of a successful read.
pub fn encode_reply(
    header: &RequestHeader,
    terms: Terms,
    result: Result<&[Range<u64>], Failure>,
    output: &mut Vec<u8>,
) {
    let chunk_header = |kind: u16, len: usize| ChunkHeader {
        magic: wire::CHUNK_MAGIC.into(),
        flags: chunk::FLAG_DONE.into(),
        kind: kind.into(),
        cookie: header.cookie,
        len: len32(len),
    };
    match (result, header.command.get()) {
        (Err(Failure { errno, message }), _) if terms.structured => {
            let message_len = u16::try_from(message.len()).unwrap_or(0).into();
            let len = size_of::<ErrorChunk>() + message.len();
            output.extend(chunk_header(chunk::ERROR, len).as_bytes());
            output.extend(ErrorChunk { error: errno.into(), message_len }.as_bytes());
            output.extend(message.as_bytes());
        }
        (Ok(_), command::READ) if terms.structured => {
            let len = size_of_val(&header.offset) + header.len.get() as usize;
            output.extend(chunk_header(chunk::OFFSET_DATA, len).as_bytes());
            output.extend(header.offset.as_bytes());
        }
        (Ok(holes), command::BLOCK_STATUS) => {
            let start = header.offset.get();
            let range = start..start + u64::from(header.len.get().min(MAX_STATUS_BYTES));
            let limit = if header.flags.get() & REQ_ONE != 0 { 1 } else { MAX_EXTENTS };
            let extents = extents(range, holes).take(limit);
            let len = size_of_val(&allocation::ID) + extents.clone().count() * size_of::<Extent>();
            output.extend(chunk_header(chunk::BLOCK_STATUS, len).as_bytes());
            output.extend(allocation::ID.to_be_bytes());
            extents.for_each(|extent| output.extend(extent.as_bytes()));
        }
        _ => {
            let error = result.err().map_or(0, |failure| failure.errno).into();
            let magic = wire::SIMPLE_REPLY_MAGIC.into();
            output.extend(SimpleReply { magic, error, cookie: header.cookie }.as_bytes());
        }
    }
}

/// Covers `range` with data and holes, in order.
fn extents(range: Range<u64>, holes: &[Range<u64>]) -> impl Iterator<Item = Extent> + Clone {
    let ends =
        holes.iter().flat_map(|hole| [(hole.start, 0), (hole.end, allocation::HOLE_OF_ZEROS)]);
    let mut at = range.start;
    ends.chain([(range.end, 0)]).filter_map(move |(end, flags)| {
        let len = end.clamp(at, range.end) - at;
        at += len;
        (len > 0).then(|| Extent { len: len32(len), flags: flags.into() })
    })
}
