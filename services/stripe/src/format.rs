//! What a member holds: two copies of the header, and from `data_offset` on its chunks.

use anyhow::ensure;
use vblk_function::store::{BLOCK_BYTES, Block};
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};

use crate::layout::{DATA_OFFSET, Layout};

pub const HEADER_MAGIC: [u8; 8] = *b"vblkstrp";
pub const MAX_MEMBERS: usize = 16;
const MAX_CHUNK_SIZE: u64 = 1 << 30;

/// What the config called each member when the header was written, cut short or filled with
/// zeros. It serves only to name a member that is missing.
pub type Names = [[u8; 128]; MAX_MEMBERS];

/// The body of a header block. The block's `store` names the stripe, and its `generation`
/// counts changes; 0 means that the stripe is still being made.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct Body {
    position: U64,
    members: U64,
    data_offset: U64,
    chunk_size: U64,
    rows: U64,
    names: Names,
}

const _: () = assert!(size_of::<Body>() == 2088);

#[derive(Clone, Debug, PartialEq)]
pub struct Header {
    /// Which member this copy is on, from 0.
    pub position: u64,
    pub layout: Layout,
    pub names: Names,
}

impl Header {
    pub fn parse(block: &Block) -> anyhow::Result<Self> {
        let Body { position, members, data_offset, chunk_size, rows, names } = block.body();
        let layout =
            Layout { members: members.get(), chunk_size: chunk_size.get(), rows: rows.get() };
        ensure!(
            data_offset == DATA_OFFSET
                && (2..=MAX_MEMBERS as u64).contains(&layout.members)
                && position < members
                && layout.chunk_size.is_power_of_two()
                && (BLOCK_BYTES..=MAX_CHUNK_SIZE).contains(&layout.chunk_size)
                && (1..=layout.most_rows()).contains(&layout.rows),
            "its header makes no sense"
        );
        Ok(Self { position: position.get(), layout, names })
    }

    pub fn write_to(&self, block: &mut Block) {
        block.set_body(&Body {
            position: self.position.into(),
            members: self.layout.members.into(),
            data_offset: DATA_OFFSET.into(),
            chunk_size: self.layout.chunk_size.into(),
            rows: self.layout.rows.into(),
            names: self.names,
        });
    }

    /// By position.
    pub fn member_names(&self) -> impl Iterator<Item = String> {
        let names = self.names.iter().zip(0..self.layout.members);
        names.map(|(name, _)| String::from_utf8_lossy(name).trim_end_matches('\0').to_owned())
    }
}

pub fn pack_names<'a>(names: impl Iterator<Item = &'a str>) -> Names {
    let mut packed = [[0; _]; _];
    for (field, name) in packed.iter_mut().zip(names) {
        field.iter_mut().zip(name.bytes()).for_each(|(to, from)| *to = from);
    }
    packed
}

#[cfg(test)]
mod tests {
    use super::*;

    fn any_header(rng: &mut fastrand::Rng) -> (Header, Block) {
        let (members, chunk_size) = (rng.u64(2..=16), BLOCK_BYTES << rng.u32(..=18));
        let layout = Layout::new(members, (2 << 30) << rng.u32(..33), Some(chunk_size));
        let names = pack_names(["a", &"long".repeat(50)].into_iter());
        let header = Header { position: rng.u64(..members), layout, names };
        let mut block = Block::new(HEADER_MAGIC, [1; 16]);
        header.write_to(&mut block);
        (header, block)
    }

    #[test]
    fn a_header_reads_as_it_was_written() {
        for seed in 0..1000 {
            let (header, block) = any_header(&mut fastrand::Rng::with_seed(seed));
            assert_eq!(Header::parse(&block).unwrap(), header);
            let names: Vec<_> = header.member_names().take(2).collect();
            assert_eq!(names, ["a", &"long".repeat(32)]);
        }
    }

    #[test]
    fn a_changed_header_is_refused_or_keeps_every_byte_inside_a_member() {
        let mut accepted = 0;
        for seed in 0..20_000 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let (_, mut block) = any_header(&mut rng);
            for _ in 0..rng.u8(1..3) {
                let values = [rng.u64(..20), 1 << rng.u32(..64), u64::MAX >> rng.u32(..64)];
                block.words[rng.usize(..6)] = values[rng.usize(..3)].into();
            }
            let Ok(Header { position, layout, .. }) = Header::parse(&block) else { continue };
            accepted += 1;
            let data = DATA_OFFSET..layout.member_size();
            assert!(layout.size() < 1 << 62, "seed {seed}");
            assert_eq!(layout.share(position, 0..layout.size()), data, "seed {seed}");
            for offset in [0, rng.u64(..layout.size()), layout.size() - 1] {
                let (position, at) = layout.locate(offset);
                assert!(position < layout.members && data.contains(&at), "seed {seed}");
            }
        }
        assert!((2000..18_000).contains(&accepted), "{accepted}");
    }
}
