//! The PDUs that a connection has still to send. A read's data goes out from where it was read to.

use std::collections::VecDeque;
use std::io;
use std::os::fd::OwnedFd;

use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, HEADER_DIGEST, Header};
use vblk_os::Slice;
use vblk_os::socket::{self, Part};
use zerocopy::IntoBytes;

/// A termination that quotes the longest header. No host can ask for data to start later.
const MAX_HEAD: usize = 24 + 128;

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

struct Pdu {
    head: [u8; MAX_HEAD],
    head_len: usize,
    data: Option<Slice>,
    digest: Option<[u8; DIGEST_BYTES]>,
    /// The slot that is free once this has gone.
    frees: Option<u8>,
}

impl Pdu {
    fn parts(&self) -> impl Iterator<Item = Part<'_>> {
        let digest = self.digest.as_ref().map(|digest| Part::Bytes(digest));
        [
            Some(Part::Bytes(&self.head[..self.head_len])),
            self.data.as_ref().map(Part::Slice),
            digest,
        ]
        .into_iter()
        .flatten()
    }

    fn len(&self) -> usize {
        self.head_len
            + self.data.as_ref().map_or(0, Slice::len)
            + self.digest.map_or(0, |it| it.len())
    }
}

#[derive(Default)]
pub struct Outbox {
    /// What has been agreed: which digests there are, and where data starts.
    pub digests: u8,
    pub alignment: usize,
    queue: VecDeque<Pdu>,
    /// How much of the first has been sent.
    sent: usize,
    is_terminated: bool,
}

impl Outbox {
    pub fn is_empty(&self) -> bool {
        self.queue.is_empty()
    }

    /// `rest` is what the kind adds to the header.
    pub fn push(&mut self, kind: u8, rest: &[u8], data: Option<Slice>, frees: Option<u8>) {
        if self.is_terminated {
            return;
        }
        let header_len = size_of::<Header>() + rest.len();
        let (mut flags, mut head_len) = (self.digests & HEADER_DIGEST, header_len);
        head_len += if flags == 0 { 0 } else { DIGEST_BYTES };
        if data.is_some() {
            flags |= self.digests & DATA_DIGEST | tcp::LAST_DATA;
            head_len = head_len.next_multiple_of(self.alignment);
        }
        let digest = data
            .as_ref()
            .filter(|_| flags & DATA_DIGEST != 0)
            .map(|data| digest_of(data).to_le_bytes());
        let data_offset = if data.is_some() { head_len } else { 0 };
        let mut pdu = Pdu { head: [0; MAX_HEAD], head_len, data, digest, frees };
        let [header_len_field, data_offset] =
            [header_len, data_offset].map(|it| it.try_into().expect("a short header"));
        let len = u32::try_from(pdu.len()).expect("a slot's data").into();
        let header = Header { kind, flags, header_len: header_len_field, data_offset, len };
        pdu.head[..size_of::<Header>()].copy_from_slice(header.as_bytes());
        pdu.head[size_of::<Header>()..header_len].copy_from_slice(rest);
        if flags & HEADER_DIGEST != 0 {
            let digest = crc32c::crc32c(&pdu.head[..header_len]).to_le_bytes();
            pdu.head[header_len..][..DIGEST_BYTES].copy_from_slice(&digest);
        }
        self.queue.push_back(pdu);
    }

    /// The last PDU of a connection. It has no digest, and quotes the header that is to blame.
    pub fn terminate(&mut self, status: u16, information: u32, culprit: &[u8]) {
        let rest = tcp::Termination {
            status: status.into(),
            information: information.into(),
            reserved: [0; 10],
        };
        self.digests = 0;
        self.push(tcp::CONTROLLER_TERMINATES, rest.as_bytes(), None, None);
        self.is_terminated = true;
        let pdu = self.queue.back_mut().expect("just pushed");
        let quoted = &culprit[..culprit.len().min(MAX_HEAD - pdu.head_len)];
        pdu.head[pdu.head_len..][..quoted.len()].copy_from_slice(quoted);
        pdu.head_len += quoted.len();
        pdu.head[4] = pdu.head_len.try_into().expect("a short header");
    }

    /// Sends as much as one system call takes, and lists the slots that are free after it.
    pub fn send(&mut self, socket: &OwnedFd, free: &mut Vec<u8>) -> io::Result<()> {
        self.sent += socket::send(socket, self.queue.iter().flat_map(Pdu::parts), self.sent)?;
        while let Some(beyond) = self.queue.front().and_then(|pdu| self.sent.checked_sub(pdu.len()))
        {
            self.sent = beyond;
            free.extend(self.queue.pop_front().and_then(|pdu| pdu.frees));
        }
        Ok(())
    }
}
