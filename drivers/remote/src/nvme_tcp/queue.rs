//! One queue, which is one TCP connection: its PDUs, and the data of its commands.

use anyhow::{Context as _, bail, ensure};
use vblk_nvme::command::{Descriptor, USES_SGL};
use vblk_nvme::tcp::{self, DATA_DIGEST, DIGEST_BYTES, Greeting, HEADER_DIGEST, Header, Transfer};
use vblk_nvme::{Command, Completion};
use vblk_os::Slice;
use zerocopy::{FromBytes, FromZeros, IntoBytes, transmute};

use crate::server::MAX_DATA;
use crate::socket::Stream;

const NONSENSE: &str = "it sent garbage for a reply";
/// Of every PDU that a controller sends after its greeting.
const HEADER_LEN: usize = size_of::<Header>() + size_of::<Transfer>();

pub enum Data {
    None,
    FromController(Slice),
    ToController(Slice),
}

/// A command in flight, and how much of its data has moved.
struct Slot(Data, usize);

pub struct Queue {
    pub stream: Stream,
    digests: u8,
    /// Of the data that we send.
    alignment: usize,
    max_in_a_pdu: usize,
    /// The most data that goes inside a command.
    pub inline: usize,
    /// By command id.
    slots: Vec<Option<Slot>>,
    pub in_flight: usize,
}

impl Queue {
    pub async fn greet(mut stream: Stream, digests: bool, entries: usize) -> anyhow::Result<Self> {
        let mut ours = Greeting::new_zeroed();
        ours.digests = if digests { HEADER_DIGEST | DATA_DIGEST } else { 0 };
        let header =
            |kind| Header { kind, flags: 0, header_len: 128, data_offset: 0, len: 128.into() };
        stream
            .outbox
            .extend([header(tcp::CONNECTION_REQUEST).as_bytes(), ours.as_bytes()].concat());
        let answer: Header = stream.next().await?;
        ensure!(
            answer.as_bytes() == header(tcp::CONNECTION_RESPONSE).as_bytes(),
            "it does not speak NVMe/TCP"
        );
        let theirs: Greeting = stream.next().await?;
        ensure!(
            theirs.version == 0 && theirs.alignment < 32 && theirs.limit >= 4096,
            "its greeting makes no sense"
        );
        ensure!(
            theirs.digests == ours.digests,
            "it does not agree on digests; `?digests=off` in the URL goes without"
        );
        Ok(Self {
            stream,
            digests: ours.digests,
            alignment: (usize::from(theirs.alignment) + 1) * 4,
            max_in_a_pdu: theirs.limit.get() as usize,
            // What a Connect needs.
            inline: 1024,
            slots: (0..entries).map(|_| None).collect(),
            in_flight: 0,
        })
    }

    fn digest_len(&self, which: u8) -> usize {
        if self.digests & which == 0 { 0 } else { DIGEST_BYTES }
    }

    fn send(&mut self, kind: u8, flags: u8, rest: &[u8], data: Option<&Slice>) {
        let header_len = size_of::<Header>() + rest.len();
        let head_len = header_len + self.digest_len(HEADER_DIGEST);
        let data_offset = data.map_or(0, |_| head_len.next_multiple_of(self.alignment));
        let len =
            data.map_or(head_len, |data| data_offset + data.len() + self.digest_len(DATA_DIGEST));
        let header = Header {
            kind,
            flags: flags | self.digests & if data.is_some() { !0 } else { HEADER_DIGEST },
            header_len: header_len.try_into().expect("a short header"),
            data_offset: data_offset.try_into().expect("a short header"),
            len: u32::try_from(len).expect("one command's data").into(),
        };
        let (start, outbox) = (self.stream.outbox.len(), &mut self.stream.outbox);
        outbox.extend_from_slice(header.as_bytes());
        outbox.extend_from_slice(rest);
        if self.digests & HEADER_DIGEST != 0 {
            outbox.extend(crc32c::crc32c(&outbox[start..]).to_le_bytes());
        }
        if let Some(data) = data {
            outbox.resize(start + data_offset, 0);
            let bytes = self.stream.append(data);
            let digest =
                (self.digests & DATA_DIGEST != 0).then(|| crc32c::crc32c(bytes).to_le_bytes());
            self.stream.outbox.extend(digest.into_iter().flatten());
        }
    }

    pub fn submit(&mut self, id: u16, mut command: Command, data: Data) {
        let (len, inline) = match &data {
            Data::None => (0, None),
            Data::FromController(data) => (data.len(), None),
            Data::ToController(data) => {
                (data.len(), Some(data).filter(|it| it.len() <= self.inline))
            }
        };
        let kind = if inline.is_some() { Descriptor::IN_CAPSULE } else { Descriptor::BY_TRANSPORT };
        (command.id, command.flags) = (id.into(), USES_SGL);
        command.data =
            transmute!(Descriptor::new(kind, 0, len.try_into().expect("one command's data")));
        self.send(tcp::COMMAND, 0, command.as_bytes(), inline);
        let moved = inline.map_or(0, Slice::len);
        self.slots[usize::from(id)] = Some(Slot(data, moved));
        self.in_flight += 1;
    }

    /// Returns whether any byte moved. `expects` is as for [`Stream::exchange`].
    pub fn poll(
        &mut self,
        expects: bool,
        mut done: impl FnMut(Completion) -> anyhow::Result<()>,
    ) -> anyhow::Result<bool> {
        let moved = self.stream.exchange(expects)?;
        while let Ok((header, _)) = Header::read_from_prefix(self.stream.unread()) {
            let (head_len, len) =
                (HEADER_LEN + self.digest_len(HEADER_DIGEST), header.len.get() as usize);
            ensure!(
                header.kind != tcp::CONTROLLER_TERMINATES,
                "it has ended the connection for a fault of the protocol"
            );
            let most = if header.kind == tcp::CONTROLLER_DATA {
                MAX_DATA as usize + 512
            } else {
                head_len
            };
            ensure!(
                usize::from(header.header_len) == HEADER_LEN && (head_len..=most).contains(&len),
                NONSENSE
            );
            let Some(pdu) = self.stream.unread().get(..len) else { break };
            check_digest(&pdu[..head_len], HEADER_LEN)?;
            let rest: [u8; 16] = pdu[size_of::<Header>()..HEADER_LEN].try_into()?;
            let completion = match header.kind {
                tcp::RESPONSE => Some(transmute!(rest)),
                tcp::CONTROLLER_DATA => self.take_data(header, transmute!(rest), head_len)?,
                tcp::READY_TO_TRANSFER => self.give_data(transmute!(rest)).map(|()| None)?,
                _ => bail!(NONSENSE),
            };
            self.stream.consume(len);
            if let Some(completion) = completion {
                self.end(&completion)?;
                done(completion)?;
            }
        }
        Ok(moved)
    }

    fn end(&mut self, completion: &Completion) -> anyhow::Result<()> {
        let slot = self.slots.get_mut(usize::from(completion.id.get())).and_then(Option::take);
        let Slot(data, moved) = slot.context("it answered a command that was not sent")?;
        self.in_flight -= 1;
        if let Data::FromController(data) | Data::ToController(data) = data {
            ensure!(
                moved == data.len() || completion.status().code().0 != 0,
                "it ended a command after {moved} of {} bytes",
                data.len()
            );
        }
        Ok(())
    }

    /// The next part of a command's data, if that is what the controller speaks of.
    fn advance(&mut self, transfer: Transfer, to_controller: bool) -> anyhow::Result<Slice> {
        let slot = self.slots.get_mut(usize::from(transfer.command.get())).and_then(Option::as_mut);
        let (data, moved) = match (slot, to_controller) {
            (Some(Slot(Data::FromController(data), moved)), false)
            | (Some(Slot(Data::ToController(data), moved)), true) => (data, moved),
            _ => bail!("it speaks of data that no command has"),
        };
        let part = data
            .get(*moved, transfer.len.get() as usize)
            .filter(|it| !it.is_empty() && transfer.offset.get() as usize == *moved);
        part.inspect(|part| *moved += part.len()).context("it speaks of data outside a command's")
    }

    /// The PDU is at the start of the inbox. It may stand for the response too.
    fn take_data(
        &mut self,
        header: Header,
        transfer: Transfer,
        head_len: usize,
    ) -> anyhow::Result<Option<Completion>> {
        let (part, start) = (self.advance(transfer, false)?, usize::from(header.data_offset));
        let len = start + part.len() + self.digest_len(DATA_DIGEST);
        ensure!(start >= head_len && len == header.len.get() as usize, NONSENSE);
        let bytes = &self.stream.unread()[start..len];
        check_digest(bytes, part.len())?;
        part.write(0, &bytes[..part.len()]);
        Ok((header.flags & tcp::SUCCEEDED != 0)
            .then(|| Completion { id: transfer.command, ..Completion::new_zeroed() }))
    }

    fn give_data(&mut self, asked: Transfer) -> anyhow::Result<()> {
        let data = self.advance(asked, true)?;
        for at in (0..data.len()).step_by(self.max_in_a_pdu) {
            let part = data.slice(at, self.max_in_a_pdu.min(data.len() - at));
            let (offset, len) =
                (asked.offset + u32::try_from(at)?, u32::try_from(part.len())?.into());
            let flags = if at + part.len() == data.len() { tcp::LAST_DATA } else { 0 };
            self.send(
                tcp::HOST_DATA,
                flags,
                Transfer { offset, len, reserved: 0.into(), ..asked }.as_bytes(),
                Some(&part),
            );
        }
        Ok(())
    }
}

/// What follows the first `len` bytes, if anything, is their digest.
fn check_digest(bytes: &[u8], len: usize) -> anyhow::Result<()> {
    let (covered, digest) = bytes.split_at(len);
    ensure!(
        digest.is_empty() || digest == crc32c::crc32c(covered).to_le_bytes(),
        "a reply's digest is wrong"
    );
    Ok(())
}
