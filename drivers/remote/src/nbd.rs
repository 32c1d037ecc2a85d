//! An NBD client: one connection, pipelined, with simple replies.

use std::time::Duration;

use anyhow::{Context as _, bail, ensure};
use vblk_nbd::{
    self as wire, command, command_flag, errno, export_flag, info, len32, option, option_reply,
};
use vblk_ring::{Op, Status};
use zerocopy::{FromBytes, IntoBytes};

use crate::server::{Command, Dialer, Server, Shape};
use crate::socket::{Sockets, Stream};

const DEPTH: u16 = 128;
/// A server may take a string of up to 4 KiB to refuse, and tell of a few things besides the export.
const MAX_REPLY: u32 = 8 << 10;
const MAX_REPLIES: usize = 16;

pub struct Dial {
    pub sockets: Sockets,
    pub export: String,
}

pub struct Connection {
    stream: Stream,
    /// By id.
    commands: Vec<Option<Command>>,
    in_flight: usize,
}

fn ask(stream: &mut Stream, option: u32, data: &[u8]) {
    let header = wire::OptionHeader {
        magic: wire::OPTION_MAGIC.into(),
        option: option.into(),
        len: len32(data.len()),
    };
    stream.outbox.extend([header.as_bytes(), data].concat());
}

impl Dial {
    async fn negotiate(
        &self,
        stream: &mut Stream,
    ) -> anyhow::Result<(wire::Export, Option<wire::BlockSizes>)> {
        let greeting: wire::Greeting = stream.next().await?;
        ensure!(greeting.magic == wire::MAGIC, "it does not speak NBD");
        let fixed = wire::handshake_flag::FIXED_NEWSTYLE;
        ensure!(
            greeting.option_magic == wire::OPTION_MAGIC && greeting.flags.get() & fixed != 0,
            "it does not speak fixed newstyle NBD"
        );
        stream.outbox.extend(u32::from(fixed).to_be_bytes());
        let (name, wishes) = (self.export.as_bytes(), [1, info::BLOCK_SIZE].map(u16::to_be_bytes));
        ask(stream, option::GO, &[len32(name.len()).as_bytes(), name, wishes.as_bytes()].concat());
        let (mut export, mut sizes) = (None, None);
        for _ in 0..MAX_REPLIES {
            let reply: wire::OptionReply = stream.next().await?;
            ensure!(
                reply.magic == wire::OPTION_REPLY_MAGIC
                    && reply.option == option::GO
                    && reply.len <= MAX_REPLY,
                "its handshake makes no sense"
            );
            let data = stream.take(reply.len.get() as usize).await?;
            let said = String::from_utf8_lossy(&data);
            match (
                reply.kind.get(),
                data.split_first_chunk().map(|(kind, rest)| (u16::from_be_bytes(*kind), rest)),
            ) {
                (option_reply::ACK, _) => {
                    return Ok((export.context("it has not told its size")?, sizes));
                }
                (option_reply::INFO, Some((info::EXPORT, rest))) => {
                    export = wire::Export::read_from_bytes(rest).ok()
                }
                (option_reply::INFO, Some((info::BLOCK_SIZE, rest))) => {
                    sizes = wire::BlockSizes::read_from_bytes(rest).ok()
                }
                (option_reply::INFO, _) => {}
                (option_reply::ERR_UNSUP, _) => {
                    ask(stream, option::EXPORT_NAME, name);
                    let (export, _padding): (_, [u8; 124]) =
                        (stream.next().await?, stream.next().await?);
                    return Ok((export, None));
                }
                (option_reply::ERR_UNKNOWN, _) => bail!("it has no export {:?}", self.export),
                (option_reply::ERR_TLS_REQUIRED, _) => {
                    bail!("it requires TLS, which vblk does not speak")
                }
                (kind, _) => bail!("it refuses the export (reply {kind:#x}): {said}"),
            }
        }
        bail!("its handshake does not end")
    }
}

impl Dialer for Dial {
    type Server = Connection;

    async fn open(&self) -> anyhow::Result<(Connection, Shape)> {
        let [mut stream] = self.sockets.dial().await?;
        let (export, sizes) = self.negotiate(&mut stream).await?;
        let has = |flag| export.flags.get() & flag != 0;
        // NBD does not say whether zeros are written out. A server with all three has a way not to.
        let unmaps =
            [export_flag::SEND_WRITE_ZEROES, export_flag::SEND_TRIM, export_flag::SEND_FAST_ZERO];
        let max_data =
            sizes.map_or(wire::MAX_PAYLOAD, |it| it.maximum.get().min(wire::MAX_PAYLOAD)).into();
        let shape = Shape {
            size: export.size.get(),
            block_size: sizes.map_or(1, |it| it.minimum.get()).max(512),
            read_only: has(export_flag::READ_ONLY),
            identity: [0; 16],
            lasting_identity: [0; 16],
            refusal: None,
            reserves: false,
            unmaps: unmaps.into_iter().all(has),
            has_cache: has(export_flag::SEND_FLUSH),
            max_data,
            max_zeros: if has(export_flag::SEND_WRITE_ZEROES) { max_data } else { 0 },
            max_discard: if has(export_flag::SEND_TRIM) { max_data } else { 0 },
            depth: DEPTH,
        };
        Self::check(&shape, self.sockets.site.settings())?;
        self.sockets.fence(vec![stream.socket.clone()], Duration::ZERO, || Ok(())).await?;
        Ok((Connection { stream, commands: vec![None; DEPTH.into()], in_flight: 0 }, shape))
    }

    fn check(shape: &Shape, settings: crate::Settings) -> anyhow::Result<()> {
        ensure!(
            shape.has_cache || shape.read_only || !settings.writes || !settings.needs_flush,
            "the server cannot flush, so a power cut there would lose flushed data; turn that on \
             (`flush = true` for nbd-server), or say `needs_flush = false` if it has no write cache"
        );
        Ok(())
    }
}

impl Server for Connection {
    fn submit(&mut self, id: u16, new: Command) {
        let (kind, flags) = match new.op {
            Op::Read => (command::READ, 0),
            Op::Write => (command::WRITE, 0),
            Op::Discard => (command::TRIM, 0),
            Op::Zero => (command::WRITE_ZEROES, command_flag::NO_HOLE),
            Op::Unmap => (command::WRITE_ZEROES, 0),
            _ => (command::FLUSH, 0),
        };
        let header = wire::RequestHeader {
            magic: wire::REQUEST_MAGIC.into(),
            flags: flags.into(),
            command: kind.into(),
            cookie: u64::from(id).into(),
            offset: new.offset.into(),
            len: len32(new.len),
        };
        self.stream.outbox.extend_from_slice(header.as_bytes());
        if let Some(data) = new.data.as_ref().filter(|_| new.op == Op::Write) {
            self.stream.append(data);
        }
        self.commands[usize::from(id)] = Some(new);
        self.in_flight += 1;
    }

    fn poll(&mut self, done: &mut Vec<(u16, Status)>) -> anyhow::Result<bool> {
        let moved = self.stream.exchange(self.in_flight > 0)?;
        while let Ok((reply, rest)) = wire::SimpleReply::read_from_prefix(self.stream.unread()) {
            ensure!(reply.magic == wire::SIMPLE_REPLY_MAGIC, "it sent garbage for a reply");
            let id = u16::try_from(reply.cookie.get()).unwrap_or(u16::MAX);
            let command = self.commands.get(usize::from(id)).and_then(Option::as_ref);
            let command = command.context("it answered a request that was not made")?;
            let status = match reply.error.get() {
                0 => Status::Ok,
                errno::NOSPC => Status::NoSpace,
                errno::PERM if command.op != Op::Read => Status::ReadOnly,
                errno::SHUTDOWN => bail!("it is shutting down"),
                error => {
                    log::warn!(
                        "{:?} at byte {} failed with NBD error {error}",
                        command.op,
                        command.offset
                    );
                    Status::Io
                }
            };
            let mut len = 0;
            if let Some(data) =
                command.data.as_ref().filter(|_| (command.op, status) == (Op::Read, Status::Ok))
            {
                let Some(bytes) = rest.get(..data.len()) else { break };
                data.write(0, bytes);
                len = bytes.len();
            }
            self.stream.consume(size_of::<wire::SimpleReply>() + len);
            self.commands[usize::from(id)] = None;
            self.in_flight -= 1;
            done.push((id, status));
        }
        Ok(moved)
    }
}
