//! Sparse devices in memory, which are cheap to copy and finish each request within the call.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use vblk_os::Slice;
use vblk_ring::Op;
use vblk_router::Files;

pub const PAGE: u64 = 4096;
/// Starts each page that a client writes.
pub const CLIENT_DATA: [u8; 8] = *b"a client";

pub type Page = [u8; 4096];

#[derive(Clone, Default)]
pub struct Image {
    pub size: u64,
    /// By number. The rest are holes.
    pub pages: BTreeMap<u64, Arc<Page>>,
    /// How much at its start no client's data may land in.
    pub reserved: u64,
    pub read_only: bool,
    /// Every request fails.
    pub dead: bool,
}

pub struct Images(pub Vec<Image>);

impl Files for Images {
    fn submit(
        &mut self,
        file: u32,
        _: u32,
        op: Op,
        range: Range<u64>,
        data: impl Iterator<Item = Slice>,
    ) -> Option<io::Result<()>> {
        let image = &mut self.0[file as usize];
        assert!(range.end <= image.size && !(op.writes() && image.read_only), "{op:?} {range:?}");
        if image.dead {
            return Some(Err(io::ErrorKind::Other.into()));
        }
        let numbers = range.start / PAGE..range.end / PAGE;
        if !op.has_data() && op != Op::Flush {
            image.pages.retain(|number, _| !numbers.contains(number));
        }
        let pages =
            data.flat_map(|all| (0..all.len()).step_by(4096).map(move |at| all.slice(at, 4096)));
        for (number, buffer) in numbers.zip(pages) {
            if op == Op::Write {
                let page: Page = buffer.load(0);
                let misplaced = page.starts_with(&CLIENT_DATA) && number * PAGE < image.reserved;
                assert!(!misplaced, "a client's data lands in block {number}");
                image.pages.insert(number, Arc::new(page));
            } else {
                buffer.write(0, image.pages.get(&number).map_or(&[0; 4096], |page| &**page));
            }
        }
        Some(Ok(()))
    }

    fn is_whole(&mut self, _: u32) -> bool {
        true
    }

    fn first_hole(&mut self, file: u32, range: Range<u64>) -> Option<Range<u64>> {
        let pages = &self.0[file as usize].pages;
        let start = (range.start / PAGE..range.end / PAGE).find(|it| !pages.contains_key(it))?;
        let end = pages.range(start..).next().map_or(range.end, |(next, _)| next * PAGE);
        Some(start * PAGE..end.min(range.end))
    }
}
