//! What a request asks of the router, and what its reply says. It does no I/O.

use std::ops::Range;

use vblk_ring::{Op, Status};
use zerocopy::IntoBytes;

use super::handshake::Terms;
use super::wire::command_flag::{DF, FAST_ZERO, FUA, NO_HOLE, PAYLOAD_LEN, REQ_ONE};
use super::wire::{
    self, ChunkHeader, ErrorChunk, ExtendedChunkHeader, ExtendedExtent, Extent, Header,
    SimpleReply, allocation, chunk, command, errno, len32,
};
use crate::{Disk, Request};

// A block status reply may cover less than was asked. The client then asks for the rest.
const MAX_STATUS_BYTES: u64 = 64 << 20;
const MAX_EXTENTS: usize = 1024;
/// No reply is longer, less a read's data. Those of the handshake are far shorter.
pub const MAX_REPLY: usize = 64 + MAX_EXTENTS * size_of::<ExtendedExtent>();

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Failure {
    errno: u32,
    pub message: &'static str,
}

const fn invalid(message: &'static str) -> Failure {
    Failure { errno: errno::INVAL, message }
}

const READ_ONLY: Failure = Failure { errno: errno::PERM, message: "the disk is read-only" };

pub const IN_USE: Failure =
    Failure { errno: errno::PERM, message: "the disk has another writer, or has evicted this one" };
/// The answer to a question, and no fault of the client's.
pub const NOT_FAST: Failure =
    Failure { errno: errno::NOTSUP, message: "zeroing is no faster than writing" };

/// How many bytes follow a header, whether or not its request is valid.
pub fn payload_len(header: &Header, terms: Terms) -> u64 {
    let is_flagged = terms.extended && header.flags.get() & PAYLOAD_LEN != 0;
    if header.command == command::WRITE || is_flagged { header.len.get() } else { 0 }
}

/// Whether a valid request with this header changes the disk.
pub fn writes(header: &Header) -> bool {
    matches!(header.command.get(), command::WRITE | command::TRIM | command::WRITE_ZEROES)
}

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
pub fn decode(header: &Header, terms: Terms, disk: &Disk) -> Result<Request, Failure> {
    let (flags, mut offset, mut len) = (header.flags.get(), header.offset.get(), header.len.get());
    let (op, own_flags) = match header.command.get() {
        command::READ => (Op::Read, if terms.structured { DF } else { 0 }),
        command::WRITE => (Op::Write, if terms.extended { PAYLOAD_LEN } else { 0 }),
        command::FLUSH => (Op::Flush, 0),
        command::TRIM => (Op::Discard, 0),
        command::WRITE_ZEROES if flags & NO_HOLE != 0 => (Op::Zero, NO_HOLE | FAST_ZERO),
        command::WRITE_ZEROES => (Op::Unmap, FAST_ZERO),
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
    // Zeros that must stay allocated may have to be written, whatever lies below.
    if flags & FAST_ZERO != 0 && !(op == Op::Unmap && disk.unmaps) {
        return Err(NOT_FAST);
    }
    if op == Op::Holes {
        len = len.min(MAX_STATUS_BYTES);
    }
    let write_through = flags & FUA != 0 && op.writes();
    Ok(Request { token: 0, op, offset, len, write_through, volatile: false })
}

/// The router checks most of this too, but "Error values" asks for finer answers than it gives.
fn check_range(op: Op, offset: u64, len: u64, disk: &Disk) -> Result<(), Failure> {
    if op.writes() && disk.read_only {
        Err(READ_ONLY)
    } else if len == 0 {
        Err(invalid("the length is zero"))
    } else if op.has_data() && len > wire::MAX_PAYLOAD.into() {
        Err(invalid("the payload is larger than 32 MiB"))
    } else if offset.checked_add(len).is_none_or(|end| end > disk.size) {
        let errno = if op.writes() && op != Op::Discard { errno::NOSPC } else { errno::INVAL };
        Err(Failure { errno, message: "the range ends beyond the disk" })
    } else {
        Ok(())
    }
}

/// Writes the whole reply, less the data that follows that of a successful read.
pub fn encode_reply(
    header: &Header,
    terms: Terms,
    result: Result<&[Range<u64>], Failure>,
    output: &mut Vec<u8>,
) {
    let Header { cookie, offset, .. } = *header;
    let mut begin_chunk = |kind: u16, len: u64| {
        let (flags, kind) = (chunk::FLAG_DONE.into(), kind.into());
        if terms.extended {
            let (magic, len) = (wire::EXTENDED_CHUNK_MAGIC.into(), len.into());
            output
                .extend(ExtendedChunkHeader { magic, flags, kind, cookie, offset, len }.as_bytes());
        } else {
            let (magic, len) = (wire::CHUNK_MAGIC.into(), len32(len));
            output.extend(ChunkHeader { magic, flags, kind, cookie, len }.as_bytes());
        }
    };
    match (result, header.command.get()) {
        (Err(Failure { errno, message }), _) if terms.structured => {
            let message_len = u16::try_from(message.len()).unwrap_or(0).into();
            begin_chunk(chunk::ERROR, (size_of::<ErrorChunk>() + message.len()) as u64);
            output.extend(ErrorChunk { error: errno.into(), message_len }.as_bytes());
            output.extend(message.as_bytes());
        }
        (Ok(_), command::READ) if terms.structured => {
            begin_chunk(chunk::OFFSET_DATA, size_of_val(&offset) as u64 + header.len.get());
            output.extend(offset.as_bytes());
        }
        (Ok(holes), command::BLOCK_STATUS) => {
            let range = offset.get()..offset.get() + header.len.get().min(MAX_STATUS_BYTES);
            let limit = if header.flags.get() & REQ_ONE != 0 { 1 } else { MAX_EXTENTS };
            let extents = extents(range, holes).take(limit);
            let (id, count) = (allocation::ID.to_be_bytes(), extents.clone().count());
            if terms.extended {
                let len = 2 * id.len() + count * size_of::<ExtendedExtent>();
                begin_chunk(chunk::BLOCK_STATUS_EXT, len as u64);
                output.extend(id.iter().chain(len32(count).as_bytes()));
                for (len, flags) in extents {
                    let flags = u64::from(flags).into();
                    output.extend(ExtendedExtent { len: len.into(), flags }.as_bytes());
                }
            } else {
                begin_chunk(chunk::BLOCK_STATUS, (id.len() + count * size_of::<Extent>()) as u64);
                output.extend(id);
                for (len, flags) in extents {
                    output.extend(Extent { len: len32(len), flags: flags.into() }.as_bytes());
                }
            }
        }
        // With extended headers there are no simple replies.
        (Ok(_), _) if terms.extended => begin_chunk(chunk::NONE, 0),
        _ => {
            let error = result.err().map_or(0, |failure| failure.errno).into();
            let magic = wire::SIMPLE_REPLY_MAGIC.into();
            output.extend(SimpleReply { magic, error, cookie }.as_bytes());
        }
    }
}

/// Covers `range` with data and holes, in order. Each is a length and its flags.
fn extents(range: Range<u64>, holes: &[Range<u64>]) -> impl Iterator<Item = (u64, u32)> + Clone {
    let ends =
        holes.iter().flat_map(|hole| [(hole.start, 0), (hole.end, allocation::HOLE_OF_ZEROS)]);
    let mut at = range.start;
    ends.chain([(range.end, 0)]).filter_map(move |(end, flags)| {
        let len = end.clamp(at, range.end) - at;
        at += len;
        (len > 0).then_some((len, flags))
    })
}
