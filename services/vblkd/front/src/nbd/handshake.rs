//! Fixed newstyle negotiation, from bytes to bytes. It does no I/O.

use zerocopy::big_endian::{U16, U32};
use zerocopy::{FromBytes, Immutable, IntoBytes};

use super::wire::option_reply::{self as reply, ERR_INVALID, ERR_POLICY, ERR_UNKNOWN, ERR_UNSUP};
use super::wire::{
    self, BlockSizes, Export, Greeting, OptionHeader, OptionReply, Violation, allocation,
    export_flag, handshake_flag, info, len32, option,
};
use crate::Disk;

/// Room for several strings of the 4,096 bytes that the protocol allows each.
const MAX_OPTION: u32 = 32 << 10;
/// The longest message that a client may send in the handshake.
pub const MAX_MESSAGE: usize = size_of::<OptionHeader>() + MAX_OPTION as usize;
const _: () = assert!(crate::stream::INBOX_BYTES > 2 * MAX_MESSAGE);
const FLAGS: u16 = handshake_flag::FIXED_NEWSTYLE | handshake_flag::NO_ZEROES;

/// What the client has agreed to.
#[derive(Clone, Copy, Default)]
pub struct Terms {
    pub structured: bool,
    /// Implies `structured`.
    pub extended: bool,
    pub allocation: bool,
}

#[derive(Clone, Copy)]
pub enum Next {
    Negotiate,
    Transmit,
    Abort,
}

/// An error reply's type and message.
type Refusal = (u32, &'static str);
const MALFORMED: Refusal = (ERR_INVALID, "the option is malformed");

#[derive(Default)]
pub struct Handshake {
    client_flags: Option<u32>,
    pub terms: Terms,
}

/// A [`Handshake`] in kept memory. Zeros are one that has not begun.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub struct SavedHandshake {
    client_flags: u32,
    has_client_flags: u8,
    structured: u8,
    extended: u8,
    allocation: u8,
}

impl Handshake {
    pub fn save(&self) -> SavedHandshake {
        SavedHandshake {
            client_flags: self.client_flags.unwrap_or(0),
            has_client_flags: self.client_flags.is_some().into(),
            structured: self.terms.structured.into(),
            extended: self.terms.extended.into(),
            allocation: self.terms.allocation.into(),
        }
    }

    pub fn restore(saved: &SavedHandshake) -> Self {
        let terms = Terms {
            structured: saved.structured != 0,
            extended: saved.extended != 0,
            allocation: saved.allocation != 0,
        };
        Self { client_flags: (saved.has_client_flags != 0).then_some(saved.client_flags), terms }
    }

    pub fn greet(output: &mut Vec<u8>) {
        let (magic, option_magic) = (wire::MAGIC.into(), wire::OPTION_MAGIC.into());
        output.extend(Greeting { magic, option_magic, flags: FLAGS.into() }.as_bytes());
    }

    /// Answers the message at the start of `input` if it is whole, and says how long it was.
    /// `has_room` is whether one more client may go on to transmission.
    pub fn step(
        &mut self,
        input: &[u8],
        output: &mut Vec<u8>,
        disk: &Disk,
        has_room: bool,
    ) -> Result<Option<(usize, Next)>, Violation> {
        let Some(client_flags) = self.client_flags else {
            let Ok((flags, _)) = U32::read_from_prefix(input) else { return Ok(None) };
            if flags.get() & !u32::from(FLAGS) != 0 {
                return Err(Violation::Handshake);
            }
            self.client_flags = Some(flags.get());
            return Ok(Some((size_of::<U32>(), Next::Negotiate)));
        };
        let Ok((header, rest)) = OptionHeader::read_from_prefix(input) else { return Ok(None) };
        if header.magic != wire::OPTION_MAGIC {
            return Err(Violation::Handshake);
        }
        if header.len > MAX_OPTION {
            return Err(Violation::LongOption(header.len.get()));
        }
        let Some(data) = rest.get(..header.len.get() as usize) else { return Ok(None) };

        let next = if header.option == option::EXPORT_NAME {
            // This option has no error reply.
            check_name(data, disk).map_err(|_| Violation::NoSuchExport)?;
            if !has_room {
                return Err(Violation::Full);
            }
            output.extend(self.export(disk).as_bytes());
            if client_flags & u32::from(handshake_flag::NO_ZEROES) == 0 {
                output.extend([0; 124]);
            }
            Next::Transmit
        } else {
            let mut replies = Replies { option: header.option.get(), output };
            let result = self.option(Fields(data), &mut replies, disk, has_room);
            let (kind, message) = result.err().unwrap_or((reply::ACK, ""));
            replies.add(kind, &[message.as_bytes()]);
            result.unwrap_or(Next::Negotiate)
        };
        Ok(Some((size_of::<OptionHeader>() + data.len(), next)))
    }

    fn option(
        &mut self,
        data: Fields,
        replies: &mut Replies,
        disk: &Disk,
        has_room: bool,
    ) -> Result<Next, Refusal> {
        match replies.option {
            option::ABORT => return Ok(Next::Abort),
            option::LIST => {
                data.end()?;
                let name = disk.name.as_bytes();
                replies.add(reply::SERVER, &[len32(name.len()).as_bytes(), name]);
            }
            option::EXTENDED_HEADERS => {
                data.end()?;
                self.terms.structured = true;
                self.terms.extended = true;
            }
            option::STRUCTURED_REPLY if self.terms.extended => {
                return Err((reply::ERR_EXT_HEADER_REQD, "extended headers are in use already"));
            }
            option::STRUCTURED_REPLY => {
                data.end()?;
                self.terms.structured = true;
            }
            option::INFO => self.describe(data, replies, disk)?,
            option::GO if !has_room => return Err((ERR_POLICY, "too many connections")),
            option::GO => {
                self.describe(data, replies, disk)?;
                return Ok(Next::Transmit);
            }
            option::LIST_META_CONTEXT | option::SET_META_CONTEXT => {
                self.contexts(data, replies, disk)?;
            }
            _ => return Err((ERR_UNSUP, "the option is not supported")),
        }
        Ok(Next::Negotiate)
    }

    fn export(&self, disk: &Disk) -> Export {
        use export_flag::*;
        // A flush covers the writes of every connection, which is what CAN_MULTI_CONN promises.
        let mut flags = HAS_FLAGS | SEND_FLUSH | CAN_MULTI_CONN;
        flags |= if disk.read_only { READ_ONLY } else { SEND_FUA | SEND_TRIM | SEND_WRITE_ZEROES };
        // A client has no other way to learn that zeros are not written out.
        if disk.unmaps && !disk.read_only {
            flags |= SEND_FAST_ZERO;
        }
        if self.terms.structured {
            flags |= SEND_DF;
        }
        Export { size: disk.size.into(), flags: flags.into() }
    }

    fn describe(
        &self,
        mut data: Fields,
        replies: &mut Replies,
        disk: &Disk,
    ) -> Result<(), Refusal> {
        let name = data.string()?;
        let mut wants_name = false;
        for _ in 0..data.number::<U16>()?.get() {
            wants_name |= data.number::<U16>()? == info::NAME;
        }
        data.end()?;
        check_name(name, disk)?;

        let mut add = |kind: u16, body| replies.add(reply::INFO, &[&kind.to_be_bytes(), body]);
        let export = self.export(disk);
        let sizes = BlockSizes {
            minimum: disk.block_size.into(),
            preferred: disk.block_size.max(4096).into(),
            maximum: wire::MAX_PAYLOAD.into(),
        };
        add(info::EXPORT, export.as_bytes());
        add(info::BLOCK_SIZE, sizes.as_bytes());
        if wants_name {
            add(info::NAME, disk.name.as_bytes());
        }
        Ok(())
    }

    fn contexts(
        &mut self,
        mut data: Fields,
        replies: &mut Replies,
        disk: &Disk,
    ) -> Result<(), Refusal> {
        let selects = replies.option == option::SET_META_CONTEXT;
        if selects {
            // The earlier selection is void even if this one fails.
            self.terms.allocation = false;
            if !self.terms.structured {
                return Err((ERR_INVALID, "negotiate structured replies first"));
            }
        }
        let name = data.string()?;
        let queries = data.number::<U32>()?.get();
        let mut matches = !selects && queries == 0;
        for _ in 0..queries {
            let query = data.string()?;
            matches |= query == allocation::NAME || (!selects && query == allocation::NAMESPACE);
        }
        data.end()?;
        check_name(name, disk)?;
        if matches {
            let id = if selects { allocation::ID } else { 0 };
            replies.add(reply::META_CONTEXT, &[&id.to_be_bytes(), allocation::NAME]);
            self.terms.allocation |= selects;
        }
        Ok(())
    }
}

fn check_name(name: &[u8], disk: &Disk) -> Result<(), Refusal> {
    let known = name.is_empty() || name == disk.name.as_bytes();
    known.then_some(()).ok_or((ERR_UNKNOWN, "no such export: use the disk's name, or none"))
}

/// What is left of an option's data.
struct Fields<'a>(&'a [u8]);

impl<'a> Fields<'a> {
    fn number<T: FromBytes>(&mut self) -> Result<T, Refusal> {
        let (number, rest) = T::read_from_prefix(self.0).map_err(|_| MALFORMED)?;
        self.0 = rest;
        Ok(number)
    }

    fn string(&mut self) -> Result<&'a [u8], Refusal> {
        let len = self.number::<U32>()?.get() as usize;
        self.0.split_off(..len).ok_or(MALFORMED)
    }

    fn end(self) -> Result<(), Refusal> {
        self.0.is_empty().then_some(()).ok_or(MALFORMED)
    }
}

struct Replies<'a> {
    option: u32,
    output: &'a mut Vec<u8>,
}

impl Replies<'_> {
    fn add(&mut self, kind: u32, parts: &[&[u8]]) {
        let header = OptionReply {
            magic: wire::OPTION_REPLY_MAGIC.into(),
            option: self.option.into(),
            kind: kind.into(),
            len: len32(parts.iter().map(|part| part.len()).sum::<usize>()),
        };
        self.output.extend(header.as_bytes());
        self.output.extend(parts.iter().copied().flatten());
    }
}
