//! Finds out what each child holds.

use anyhow::{Context as _, anyhow, ensure};
use vblk_function::control::Making;
use vblk_function::store::{self, BLOCK_BYTES, Block, Uuid};
use vblk_function::{Context, Start};
use zerocopy::{FromZeros, IntoBytes};

use crate::format::{DATA_OFFSET, HAS_SUMS, HEADER_MAGIC, Header};
use crate::page::Paging;

/// A child's header.
pub(crate) struct Found {
    pub mirror: Uuid,
    pub generation: u64,
    pub header: Header,
    pub copy: u8,
}

pub(crate) enum Content {
    Leg(Box<Found>),
    Blank,
    Foreign(String),
    Unusable(String),
}

/// Whether a header's older copy is replaced by the newer, as it must be before that is acted on.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Access {
    ReadOnly,
    Repair,
}

impl Found {
    fn parse((block, copy): (Block, u8)) -> anyhow::Result<Self> {
        let header = Header::parse(&block)?;
        Ok(Self { mirror: block.store, generation: block.generation.get(), header, copy })
    }

    /// Whether it was in sync when its header was written.
    pub fn is_complete(&self) -> bool {
        self.header.has_in_sync(self.header.leg)
    }

    /// Whether this leg has got somewhere that did not lead up to `other`. If that is too long ago
    /// to tell, it may have if it went on without the other.
    pub fn is_unknown_to(&self, other: &Self) -> bool {
        let leg = other.header.leg;
        let went_alone = self.header.tried_on(leg).is_some() && !self.header.has_in_sync(leg);
        other.header.history.follows(&self.header.history).map_or(went_alone, |it| !it)
    }

    /// Whether an older header of this mirror has been used without any leg that is in sync here,
    /// or each has a past that the other lacks, as when one was restored from a backup and used.
    pub fn has_parted_from(&self, other: &Self) -> bool {
        let is_listed = self.header.tried_on(other.header.leg).is_some();
        if is_listed && self.is_unknown_to(other) && other.is_unknown_to(self) {
            return true;
        }
        let went_on =
            self.header.limit_of(other.header.leg).is_some_and(|limit| other.generation > limit);
        went_on
            && !other
                .header
                .slots()
                .any(|slot| slot.in_sync != 0 && self.header.has_in_sync(slot.leg))
    }

    /// Whether `other` is of this mirror, or has been turned away by a force.
    pub fn accounts_for(&self, other: &Self) -> bool {
        other.mirror == self.mirror || self.header.slots().any(|slot| slot.leg == other.header.leg)
    }
}

impl Content {
    pub fn found(&self) -> Option<&Found> {
        if let Self::Leg(found) = self { Some(found) } else { None }
    }
}

/// The newer of the header's copies that are sound. Each comes with its number.
fn newer_of(copies: impl IntoIterator<Item = (Block, u8)>) -> Option<anyhow::Result<Found>> {
    let sound = copies.into_iter().filter(|(block, _)| block.is_sound(HEADER_MAGIC));
    sound.max_by_key(|(block, _)| block.generation.get()).map(Found::parse)
}

/// How much of the start of a leg is its two headers.
pub const HEADER_BYTES: usize = 2 * size_of::<Block>();

/// The mirror that a leg with these first bytes has all of, as of some time. A leg that was being
/// filled has only part of one.
pub fn whole_copy_of(first: &[u8; HEADER_BYTES]) -> Option<Uuid> {
    let blocks: [Block; 2] = zerocopy::transmute!(*first);
    let found = newer_of(blocks.into_iter().zip(0..))?.ok()?;
    (found.is_complete() && !store::is_marker(first)).then_some(found.mirror)
}

/// Reads a child's newer header and writes nothing, as the child may be another host's.
pub(crate) async fn peek(cx: &Context, child: u8) -> anyhow::Result<Option<Found>> {
    let mut copies = Vec::new();
    let mut failure = None;
    for copy in 0..2 {
        let mut block = Block::new_zeroed();
        match cx.read(child, u64::from(copy) * BLOCK_BYTES, block.as_mut_bytes()).await {
            Ok(()) if store::is_marker(block.as_bytes()) => return Ok(None),
            Ok(()) => copies.push((block, copy)),
            Err(status) => failure = Some(status),
        }
    }
    match newer_of(copies) {
        Some(newer) => newer.map(Some),
        None => failure.map_or(Ok(None), Err).context("its header cannot be read"),
    }
}

async fn examine(
    cx: &Context,
    start: &Start,
    paging: Paging,
    child: u8,
    access: Access,
) -> anyhow::Result<Content> {
    let geometry =
        start.children[usize::from(child)].geometry.clone().map_err(|why| anyhow!(why))?;
    ensure!(
        geometry.size >= DATA_OFFSET + BLOCK_BYTES,
        "it is too small: a leg's metadata takes 1 MiB"
    );
    let found = match access {
        _ if start.making == Making::Always => None,
        Access::ReadOnly => peek(cx, child).await?,
        Access::Repair => store::read_header_with(cx, child, HEADER_MAGIC, HAS_SUMS)
            .await?
            .map(Found::parse)
            .transpose()?,
    };
    let Some(found) = found else {
        if start.making != Making::Always
            && let Some(found) = store::content(cx, child, geometry).await?
        {
            return Ok(Content::Foreign(format!("it holds {found}")));
        }
        ensure!(!geometry.read_only || access == Access::ReadOnly, "it is blank, but read-only");
        return Ok(Content::Blank);
    };
    ensure!(geometry.size >= found.header.leg_size(paging), "it is shorter than the mirror");
    Ok(Content::Leg(Box::new(found)))
}

pub(crate) async fn examine_all(
    cx: &Context,
    start: &Start,
    paging: Paging,
    access: impl Fn(u8) -> Access,
) -> Vec<Content> {
    let mut contents = Vec::new();
    for (child, _) in (0..).zip(&start.children) {
        let content = examine(cx, start, paging, child, access(child)).await;
        contents.push(content.unwrap_or_else(|error| Content::Unusable(format!("{error:#}"))));
    }
    contents
}
