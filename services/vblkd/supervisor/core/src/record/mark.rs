//! Tells a node's file from another one in its place, although it may have no header.

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Deserialize, Serialize)]
pub struct Mark {
    /// A file's inode and time of birth, or a device's serial number. A copy has another.
    pub object: String,
    pub size: u64,
    /// A checksum of a part of the content, which a copy shares. There is none while a stack may
    /// be writing, or if that part cannot be read.
    pub sample: Option<u32>,
}

/// How a file differs from the one that was there before.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Difference {
    Blank,
    CutShort { from: u64 },
    Replaced,
}

impl Mark {
    /// The [`Self::sample`] of nothing but zeros.
    pub const ZEROS: u32 = 0;

    /// Compares the file that was `found` with this one. Where there is a header, the function
    /// that reads it knows better what is whole and what is the same.
    pub fn difference_to(&self, found: &Self, has_header: bool) -> Option<Difference> {
        let is_same_object = self.object == found.object;
        let is_same_content = self.sample.is_some() && self.sample == found.sample;
        // The guest may have erased its own disk, unless a clean stop saw data on it.
        let may_have_been_erased = is_same_object && (has_header || self.sample.is_none());
        if found.sample == Some(Mark::ZEROS) && !is_same_content && !may_have_been_erased {
            Some(Difference::Blank)
        } else if has_header {
            None
        } else if found.size < self.size {
            Some(Difference::CutShort { from: self.size })
        } else {
            (!is_same_object && !is_same_content).then_some(Difference::Replaced)
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn copy_or_edit_in_place_is_the_same_disk_and_all_else_is_not() {
        let mark = |object: &str, size, sample| Mark { object: object.into(), size, sample };
        let (stopped, crashed) = (mark("a", 9, Some(7)), mark("a", 9, None));
        for (known, found, raw, with_header) in [
            (&stopped, mark("a", 9, Some(8)), None, None),
            (&stopped, mark("copy", 9, Some(7)), None, None),
            (&stopped, mark("b", 9, Some(8)), Some(Difference::Replaced), None),
            (&stopped, mark("b", 9, None), Some(Difference::Replaced), None),
            (&stopped, mark("a", 9, Some(Mark::ZEROS)), Some(Difference::Blank), None),
            (
                &stopped,
                mark("b", 9, Some(Mark::ZEROS)),
                Some(Difference::Blank),
                Some(Difference::Blank),
            ),
            (&stopped, mark("a", 8, Some(7)), Some(Difference::CutShort { from: 9 }), None),
            (&crashed, mark("a", 9, Some(Mark::ZEROS)), None, None),
            (&crashed, mark("b", 9, Some(7)), Some(Difference::Replaced), None),
            (&mark("a", 9, Some(Mark::ZEROS)), mark("copy", 9, Some(Mark::ZEROS)), None, None),
        ] {
            let changes = [false, true].map(|has_header| known.difference_to(&found, has_header));
            assert_eq!(changes, [raw, with_header], "{known:?} and {found:?}");
        }
    }
}
