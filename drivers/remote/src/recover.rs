//! Readies a new connection: sees that it is to the same disk, and writes again what the last one
//! may have lost.

use std::ops::Range;

use anyhow::{Context as _, ensure};
use vblk_function::control::Report;
use vblk_os::Slice;
use vblk_ring::{Op, Status};

use crate::keep::{AnotherDisk, Flag, Keep, SECTOR};
use crate::server::{Command, Dialer, HAS_A_WRITER, MAX_DATA, Server, Shape, Site};

struct Replay<'a, S> {
    site: &'a Site,
    server: S,
    /// By id.
    in_flight: Vec<Option<Range<u64>>>,
}

impl<S: Server> Replay<'_, S> {
    /// Waits until no command in flight is one that `blocks`.
    async fn wait(&mut self, blocks: impl Fn(&[Option<Range<u64>>]) -> bool) -> anyhow::Result<()> {
        let mut done = Vec::new();
        while blocks(&self.in_flight) {
            let look = || {
                while done.is_empty() && self.server.poll(&mut done)? {}
                Ok((!done.is_empty()).then_some(()))
            };
            self.site.until(self.site.settings().timeout, look).await?;
            for (id, status) in done.drain(..) {
                self.in_flight[usize::from(id)] = None;
                match status {
                    Status::ReadOnly => return Err(status).context(HAS_A_WRITER),
                    status => status.result()?,
                }
            }
        }
        Ok(())
    }

    /// Commands that overlap keep their order.
    async fn send(&mut self, command: Command) -> anyhow::Result<()> {
        let range = command.offset..command.offset + command.len;
        let overlaps = |other: &Range<u64>| other.start < range.end && range.start < other.end;
        self.wait(|all| !all.contains(&None) || all.iter().flatten().any(overlaps)).await?;
        let (id, free) = (0..)
            .zip(&mut self.in_flight)
            .find(|(_, it)| it.is_none())
            .context("it has no room")?;
        *free = Some(range);
        self.server.submit(id, command);
        Ok(())
    }

    async fn drain(&mut self) -> anyhow::Result<()> {
        self.wait(|all| all.iter().any(Option::is_some)).await
    }

    async fn sector_at(&mut self, offset: u64, block: Slice) -> anyhow::Result<[u8; SECTOR]> {
        let (len, data) = (block.len() as u64, Some(block.clone()));
        self.send(Command { op: Op::Read, offset, len, data }).await?;
        let which = if offset == 0 { "its first block" } else { "a mirror's header on it" };
        self.drain().await.with_context(|| format!("{which} cannot be read"))?;
        Ok(block.load(0))
    }
}

pub async fn connect<D: Dialer>(
    site: &Site,
    dialer: &D,
    keep: &Keep,
    zeros: &Slice,
) -> anyhow::Result<(D::Server, Shape)> {
    let (server, mut shape) = dialer.open().await?;
    let block_size = shape.block_size;
    ensure!(
        block_size.is_power_of_two() && (512..=4096).contains(&block_size),
        "its blocks have {block_size} bytes, not 512 to 4,096"
    );
    ensure!(
        shape.max_data >= block_size.into() && shape.depth > 0,
        "it takes no whole block at once"
    );
    ensure!(
        (block_size.into()..1 << 62).contains(&shape.size),
        "it claims to have {} bytes",
        shape.size
    );
    shape.size -= shape.size % u64::from(block_size);

    let (depth, size) = (usize::from(shape.depth.min(32)), MAX_DATA as usize);
    let buffers = Slice::anonymous(depth * size)?;
    let mut replay = Replay { site, server, in_flight: vec![None; depth] };
    let block = buffers.slice(0, block_size as usize);
    let sector = replay.sector_at(0, block.clone()).await?;
    keep.check_not_taken(&sector)?;
    shape.refusal.map_or(Ok(()), |why| Err(anyhow::Error::msg(why)))?;
    keep.check_shape(&shape)?;
    // Whoever had the disk before may have left writes in the cache, which the log knows nothing of.
    if keep.disk().is_none() && shape.has_cache && site.settings().writes && !shape.read_only {
        replay.send(Command { op: Op::Flush, offset: 0, len: 0, data: None }).await?;
        match replay.drain().await {
            // Another host has reserved it, and it can still be read.
            Err(error) if error.downcast_ref() == Some(&Status::ReadOnly) => {}
            flushed => flushed.context("it cannot be flushed")?,
        }
    }
    if keep.disk().is_none() && site.settings().is_raw && shape.lasting_identity != [0; 16] {
        let identity = vblk_function::store::identity("disk", shape.lasting_identity);
        site.link.send(&Report::Identity(identity), &[])?;
    }
    keep.check_sector(&shape, site.settings().writes, &sector)?;
    for offset in keep.hidden.offsets() {
        ensure!(
            keep.hidden.is_ours(offset, &replay.sector_at(offset, block.clone()).await?),
            AnotherDisk(
                ", or someone else has used it: a mirror's header on it has changed".into()
            )
        );
    }
    if shape.reserves && keep.has(Flag::HasReserved) {
        dialer.reserve(&mut replay.server, false).await?;
    }

    let write_again = async {
        let mut at = 0;
        while at < keep.logged() {
            if at > 0 && keep.has_header() {
                keep.check_not_taken(&replay.sector_at(0, block.clone()).await?)?;
            }
            for number in 0..depth {
                let Some(mut rest) = keep.read(&mut at, &buffers.slice(number * size, size)) else {
                    break;
                };
                while let Some(command) = shape.cut(&mut rest, zeros) {
                    replay.send(command).await?;
                }
            }
            replay.drain().await?;
        }
        anyhow::Ok(())
    };
    write_again.await.context("what it had not flushed cannot be written again")?;
    if !shape.has_cache {
        keep.flushed(keep.logged());
    }
    Ok((replay.server, shape))
}
