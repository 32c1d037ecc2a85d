//! What all stores on a child have in common: checksummed blocks, a header in two copies, and
//! the rule that nothing is overwritten unasked.
//!
//! Making a store begins with a marker in the first sector and ends with the header that
//! replaces it. Whatever stops it in between, the next start finds the marker and begins again.

use anyhow::{Context as _, bail};
use zerocopy::little_endian::{U16, U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout};

use crate::control::{Making, Report};
use crate::{Context, Geometry, Op, Start, Status};

pub const BLOCK_BYTES: u64 = 4096;
/// How many words a block holds.
pub const WORDS: usize = 504;

const VERSION: u16 = 1;
const BINDING_FEATURES: u16 = 0x0fff;
const MARKER: &[u8] = b"vblk is making a store here, and will begin again at its next start.\n";

pub type Uuid = [u8; 16];

/// The form of all of vblk's own metadata.
#[derive(Clone, FromBytes, IntoBytes, Immutable, KnownLayout)]
#[repr(C)]
pub struct Block {
    pub magic: [u8; 8],
    /// CRC-32 of the whole block, with this field taken as zero.
    checksum: U32,
    version: U16,
    /// Each store defines its own. A reader refuses a header with an unknown bit of
    /// [`BINDING_FEATURES`]; it ignores the others, and clears them when it writes the header.
    pub features: U16,
    pub store: Uuid,
    /// Where in its store it belongs, so that a misdirected block is not believed.
    pub address: U64,
    pub generation: U64,
    reserved: [U64; 2],
    pub words: [U64; WORDS],
}

const _: () = assert!(size_of::<Block>() as u64 == BLOCK_BYTES);

impl Block {
    pub fn new(magic: [u8; 8], store: Uuid) -> Self {
        Self { magic, store, version: VERSION.into(), ..Self::new_zeroed() }
    }

    fn sum(&self) -> u32 {
        let mut sum = crc32fast::Hasher::new();
        for part in [&self.magic[..], &[0; 4], &self.as_bytes()[12..]] {
            sum.update(part);
        }
        sum.finalize()
    }

    /// Sets the checksum, and returns the bytes to write.
    pub fn sealed(&mut self) -> &[u8] {
        self.checksum = self.sum().into();
        self.as_bytes()
    }

    pub fn is_sound(&self, magic: [u8; 8]) -> bool {
        self.magic == magic && self.checksum == self.sum()
    }

    /// Whether it is whole and is the block that was asked for.
    pub fn is(&self, magic: [u8; 8], store: Uuid, address: u64) -> bool {
        self.store == store && self.address == address && self.is_sound(magic)
    }

    /// The start of the words, as a struct of little-endian fields.
    pub fn body<T: FromBytes>(&self) -> T {
        T::read_from_prefix(self.words.as_bytes()).expect("a body that fits").0
    }

    pub fn set_body<T: IntoBytes + Immutable + ?Sized>(&mut self, body: &T) {
        body.write_to_prefix(self.words.as_mut_bytes()).expect("a body that fits");
    }
}

/// Reads the header in the first two blocks of a child, and returns the newer sound copy with
/// its number. Returns `None` if there is no such store there.
pub async fn read_header(
    cx: &Context,
    child: u8,
    magic: [u8; 8],
) -> anyhow::Result<Option<(Block, u8)>> {
    read_header_with(cx, child, magic, 0).await
}

/// The same, for a store that has defined the features in `known`.
pub async fn read_header_with(
    cx: &Context,
    child: u8,
    magic: [u8; 8],
    known: u16,
) -> anyhow::Result<Option<(Block, u8)>> {
    let mut copies = [Block::new_zeroed(), Block::new_zeroed()];
    let mut reads = [Ok(()); 2];
    for ((copy, read), offset) in copies.iter_mut().zip(&mut reads).zip([0, BLOCK_BYTES]) {
        *read = cx.read(child, offset, copy.as_mut_bytes()).await;
    }
    // A store is never used while its marker stands, so that the marker always means "blank".
    if is_marker(copies[0].as_bytes()) {
        return Ok(None);
    }
    let sound = copies.iter().zip(0..).filter(|(copy, _)| copy.is_sound(magic));
    if let Some((header, copy)) = sound.max_by_key(|(copy, _)| copy.generation.get()) {
        if header.version != VERSION || header.features.get() & BINDING_FEATURES & !known != 0 {
            let Block { version, features, .. } = header;
            bail!(
                "it was written by a newer vblk (format version {version}, features {features:#x})"
            );
        }
        // Leaves room to count on, whatever a damaged or forged header says.
        anyhow::ensure!(header.generation.get() < u64::MAX / 2, "its header is damaged");
        // Once we act on this copy, the other must never be taken in its place: neither an older
        // one, nor a newer one that was not completed and could not be read just now.
        let other = usize::from(1 - copy);
        let is_older =
            copies[other].is_sound(magic) && copies[other].generation != header.generation;
        if is_older || reads[other].is_err() {
            match write_copy(cx, child, header.as_bytes(), 1 - copy).await {
                Ok(()) | Err(Status::ReadOnly) => {}
                // The next header goes there first, once there is room.
                Err(status) if is_older && status.is_out_of_space() => {}
                Err(status) => bail!(
                    "a copy of its header cannot be replaced ({status}), so it opens only with `read_only`"
                ),
            }
        }
        return Ok(Some((header.clone(), copy)));
    }
    reads[0].and(reads[1]).context("its header cannot be read")?;
    if copies.iter().any(|copy| copy.magic == magic) {
        bail!("both copies of its header are damaged; restore it from a backup");
    }
    Ok(None)
}

/// Makes a new header durable in both copies, one at a time. `sound` is, and stays, a copy that
/// is known to be whole and newest. It is never the one being written.
pub async fn write_header(
    cx: &Context,
    child: u8,
    header: &mut Block,
    sound: &mut u8,
) -> Result<(), Status> {
    for copy in [1 - *sound, *sound] {
        write_copy(cx, child, header.sealed(), copy).await?;
        *sound = copy;
    }
    Ok(())
}

async fn write_copy(cx: &Context, child: u8, header: &[u8], copy: u8) -> Result<(), Status> {
    cx.write(child, u64::from(copy) * BLOCK_BYTES, header).await?;
    cx.flush(child).await
}

/// Whether the first bytes of a child say that making a store there was interrupted.
pub fn is_marker(first: &[u8]) -> bool {
    first.starts_with(MARKER)
}

/// Says what a child holds, unless it is provably blank. Writes nothing.
pub async fn content(
    cx: &Context,
    child: u8,
    geometry: Geometry,
) -> anyhow::Result<Option<&'static str>> {
    let mut first = [0; size_of::<Block>()];
    if geometry.fresh {
        return Ok(None);
    }
    cx.read(child, 0, &mut first).await.context("it cannot be read")?;
    // A crash can leave the marker's page allocated and empty.
    let from = if first.iter().all(|byte| *byte == 0) { BLOCK_BYTES } else { 0 };
    if is_marker(&first) || cx.request(Op::IsBlank, child, from, geometry.size - from).await.is_ok()
    {
        return Ok(None);
    }
    let known = [
        (&b"LUKS"[..], "a LUKS header"),
        (b"vblkpool", "a thin pool"),
        (b"vblkmirr", "a leg of a mirror"),
        (b"vblkstrp", "a member of a stripe"),
    ];
    let found = known.into_iter().find(|(magic, _)| first.starts_with(magic));
    Ok(Some(found.map_or("other data, or may hold some", |(_, name)| name)))
}

/// Checks that a store may be made on a child where none was found. Writes nothing.
pub async fn check_blank(
    cx: &Context,
    start: &Start,
    child: u8,
    geometry: Geometry,
) -> anyhow::Result<()> {
    if let Some(known) = &cx.remembered().identity {
        let found = content(cx, child, geometry).await?;
        let what = found.unwrap_or("nothing");
        bail!(
            "it held {known}, and now holds {what}; bring that back, or start over with `vblk {} {}`",
            if found.is_some() { "format" } else { "forget" },
            start.name
        );
    }
    if start.making != Making::Always
        && let Some(found) = content(cx, child, geometry).await?
    {
        bail!("it holds {found}; `vblk format {}` would destroy that", start.name);
    }
    anyhow::ensure!(!geometry.read_only, "it is blank, but read-only");
    anyhow::ensure!(start.making != Making::Never, "it is blank");
    Ok(())
}

/// Refuses a store other than the one that this node had before, and tells the record which it has
/// now. Call it before the first write to a store that was found, and after making one. `identity`
/// reads as a noun, such as "the pool 0b0e1f43-…", and must stay the same for one store.
#[doc(hidden)]
pub fn recognise(cx: &Context, start: &Start, identity: String) -> anyhow::Result<()> {
    if let Some(known) = cx
        .remembered()
        .identity
        .as_ref()
        .filter(|known| **known != identity && !cx.remembered().may_differ)
    {
        bail!(
            "it had {known}, and now finds {identity}; bring that back, or `vblk adopt {}` accepts this one",
            start.name
        );
    }
    cx.report(Report::Identity(identity));
    Ok(())
}

/// The identity, for [`recognise`], of one of vblk's own stores: "the pool 0b0e1f43-…".
#[doc(hidden)]
pub fn identity(kind: &str, uuid: Uuid) -> String {
    format!("the {kind} {}", uuid::Uuid::from_bytes(uuid))
}

/// The first step of making a store.
pub async fn write_marker(cx: &Context, child: u8, geometry: Geometry) -> Result<(), Status> {
    let mut sector = MARKER.to_vec();
    sector.resize(geometry.block_size as usize, 0);
    cx.write(child, 0, &sector).await?;
    cx.flush(child).await
}

pub fn new_uuid(cx: &Context) -> Uuid {
    let mut uuid = Uuid::default();
    cx.random(&mut uuid);
    uuid
}
