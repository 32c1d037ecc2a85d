//! What all PDUs have in common, in both directions: their headers, padding and digests.

use vblk_nvme::Command;
use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, Greeting, HEADER_DIGEST, Header, Transfer};
use vblk_os::Slice;
use zerocopy::IntoBytes;

use super::slots::{INLINE, MAX_TRANSFER};
use crate::stream::{Outbox, narrow};

/// A termination that quotes the longest header. No host can ask for data to start later.
pub const MAX_HEAD: usize = 24 + 128;

/// What ends a connection: a status for the host, the offset of a bad field, and words for the log.
pub struct Fatal(pub u16, pub u32, pub &'static str);

pub fn digest_of(data: &Slice) -> u32 {
    let mut bytes = [0; 4096];
    (0..data.len()).step_by(bytes.len()).fold(0, |sum, at| {
        let part = &mut bytes[..4096.min(data.len() - at)];
        data.read(at, part);
        crc32c::crc32c_append(sum, part)
    })
}

fn short(len: usize) -> u8 {
    len.try_into().expect("a short header")
}

#[derive(Clone, Copy, Default)]
pub struct Framing {
    /// Which digests have been agreed.
    pub digests: u8,
    /// The host wants data to start at a multiple of four bytes times one more than this.
    pub alignment: u8,
    /// The connection is over, and nothing more is queued.
    pub is_terminated: bool,
}

impl Framing {
    /// Checks a header from the host. Returns how much of the PDU comes before its data, and how
    /// much data there is.
    pub fn check(self, header: Header, is_first: bool) -> Result<(usize, u32), Fatal> {
        let bad = |offset| Fatal(tcp::INVALID_FIELD, offset, "a header is malformed");
        let (rest, most) = match (header.kind, is_first) {
            (tcp::CONNECTION_REQUEST, true) => (size_of::<Greeting>(), 0),
            (tcp::COMMAND, false) => (size_of::<Command>(), INLINE),
            (tcp::HOST_DATA, false) => (size_of::<Transfer>(), MAX_TRANSFER),
            (tcp::HOST_TERMINATES, _) => {
                return Err(Fatal(tcp::OUT_OF_SEQUENCE, 0, "it has found fault with us"));
            }
            (tcp::CONNECTION_REQUEST | tcp::COMMAND | tcp::HOST_DATA, _) => {
                return Err(Fatal(tcp::OUT_OF_SEQUENCE, 0, "it must greet first, and only once"));
            }
            _ => return Err(Fatal(tcp::INVALID_FIELD, 0, "it does not speak NVMe/TCP")),
        };
        if usize::from(header.header_len) != size_of::<Header>() + rest {
            return Err(bad(2));
        }
        let [header_digest, data_digest] =
            [HEADER_DIGEST, DATA_DIGEST].map(|it| if self.digests & it == 0 { 0 } else { 4 });
        let head_len = u32::from(header.header_len) + header_digest;
        let has_data = header.len > head_len;
        let digests =
            self.digests & if has_data { HEADER_DIGEST | DATA_DIGEST } else { HEADER_DIGEST };
        if header.flags & HEADER_DIGEST != digests & HEADER_DIGEST
            || (has_data && header.flags & DATA_DIGEST != digests & DATA_DIGEST)
        {
            return Err(bad(1));
        } else if !has_data {
            return if header.len == head_len { Ok((head_len as usize, 0)) } else { Err(bad(4)) };
        } else if most == 0 {
            return Err(bad(4));
        } else if u32::from(header.data_offset) < head_len {
            return Err(bad(3));
        }
        match header.len.get().checked_sub(u32::from(header.data_offset) + data_digest) {
            None | Some(0) => Err(bad(4)),
            Some(len) if len > most => {
                Err(Fatal(tcp::TOO_MUCH_DATA, 0, "it sent more data at once than it may"))
            }
            Some(len) => Ok((header.data_offset.into(), len)),
        }
    }

    /// Queues a PDU. `rest` is what its kind adds to the header. `frees` is the slot that is free
    /// once it has gone.
    pub fn push(
        self,
        outbox: &mut Outbox,
        kind: u8,
        rest: &[u8],
        data: Option<&Slice>,
        frees: Option<u8>,
    ) {
        if self.is_terminated {
            return;
        }
        let header_len = size_of::<Header>() + rest.len();
        let mut flags = self.digests & HEADER_DIGEST;
        let mut head_len = header_len + if flags == 0 { 0 } else { DIGEST_BYTES };
        if data.is_some() {
            flags |= self.digests & DATA_DIGEST | tcp::LAST_DATA;
            head_len = head_len.next_multiple_of((usize::from(self.alignment) + 1) * 4);
        }
        let digest = data.filter(|_| flags & DATA_DIGEST != 0).map(digest_of);
        let len = head_len + data.map_or(0, Slice::len) + digest.map_or(0, |_| DIGEST_BYTES);
        let header = Header {
            kind,
            flags,
            header_len: short(header_len),
            data_offset: data.map_or(0, |_| short(head_len)),
            len: narrow(len).into(),
        };
        let mut head = [0; MAX_HEAD];
        head[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        head[size_of::<Header>()..header_len].copy_from_slice(rest);
        if flags & HEADER_DIGEST != 0 {
            let digest = crc32c::crc32c(&head[..header_len]).to_le_bytes();
            head[header_len..][..DIGEST_BYTES].copy_from_slice(&digest);
        }
        outbox.push_bytes(&head[..head_len]);
        data.into_iter().for_each(|data| outbox.push_data(data));
        digest.into_iter().for_each(|digest| outbox.push_bytes(&digest.to_le_bytes()));
        outbox.finish_message(frees.map(usize::from));
    }
}

/// Queues the last PDU of a connection. It has no digest, and quotes the header that is to blame.
pub fn push_termination(outbox: &mut Outbox, status: u16, information: u32, culprit: &[u8]) {
    let rest = tcp::Termination {
        status: status.into(),
        information: information.into(),
        reserved: [0; 10],
    };
    let header_len = size_of::<Header>() + size_of_val(&rest);
    let quoted = &culprit[..culprit.len().min(MAX_HEAD - header_len)];
    let header = Header {
        kind: tcp::CONTROLLER_TERMINATES,
        flags: 0,
        header_len: short(header_len),
        data_offset: 0,
        len: narrow(header_len + quoted.len()).into(),
    };
    outbox.push_bytes(&[header.as_bytes(), rest.as_bytes(), quoted].concat());
    outbox.finish_message(None);
}
