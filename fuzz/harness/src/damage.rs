//! Changes the blocks of a pool or a mirror, and seals them again so that they are believed.
//!
//! It knows only what all blocks have in common, so it reaches any field that a format has.

use std::collections::BTreeMap;
use std::sync::Arc;

use vblk_function::store::Block;
use zerocopy::FromBytes;

use crate::image::{Image, Page};
use crate::input::Input;

/// An image and a page in it.
type Place = (usize, u64);

pub fn damage(images: &mut [Image], input: &mut Input) {
    // Each kind of block is as likely as any other, however few there are of it.
    let mut kinds = BTreeMap::<_, Vec<Place>>::new();
    for (index, image) in images.iter().enumerate() {
        for (number, page) in image.pages.iter().filter(|(_, page)| page.starts_with(b"vblk")) {
            kinds.entry(*page.first_chunk::<8>().unwrap()).or_default().push((index, *number));
        }
    }
    let kinds: Vec<_> = kinds.into_values().collect();
    for _ in 0..input.pick(&[1, 1, 2, 2, 3, 4, 8, 16]) {
        let places = &kinds[input.below(kinds.len())];
        let (image, number) = input.pick(places);
        let old = *images[image].pages[&number];
        let other = &kinds[input.below(kinds.len())];
        let other = input.pick(other);
        let new = changed(old, &images[other.0].pages[&other.1], input);
        let (on_all_legs, on_both_copies) = (input.one_in(3), !input.one_in(4));
        let sealed = !input.one_in(16);
        for &(twin_image, twin) in places {
            if (twin_image == image || on_all_legs)
                && (twin == number || on_both_copies && twin.max(number) < 2)
            {
                let page = Arc::make_mut(images[twin_image].pages.get_mut(&twin).unwrap());
                let changes =
                    page.as_chunks_mut::<8>().0.iter_mut().zip(words(&old).zip(words(&new)));
                changes.filter(|(_, (old, new))| old != new).for_each(|(it, (_, new))| *it = new);
                if sealed {
                    Block::mut_from_bytes(page).unwrap().sealed();
                }
            }
        }
    }
}

fn words(page: &Page) -> impl Iterator<Item = [u8; 8]> {
    page.as_chunks().0.iter().copied()
}

/// The offset of a word: mostly one that is in use, or near one.
fn some_word(page: &Page, input: &mut Input) -> usize {
    let used: Vec<_> = (0..512).zip(words(page)).filter(|(_, it)| *it != [0; 8]).collect();
    8 * match input.below(8) {
        _ if used.is_empty() => 0,
        0..5 => input.pick(&used).0,
        5 | 6 => (input.pick(&used).0 + input.below(20)) % 512,
        _ => input.below(512),
    }
}

fn changed(mut page: Page, other: &Page, input: &mut Input) -> Page {
    let at = some_word(&page, input);
    match input.below(16) {
        0..10 => input.alter(&mut page[at..][..8]),
        // Makes pointers that are sound, and so cycles and false sharing.
        10..14 => {
            let (source, len) =
                (if input.one_in(2) { *other } else { page }, input.pick(&[8, 8, 16, 96]));
            let from = some_word(&source, input);
            let len = len.min(4096 - at.max(from));
            page[at..][..len].copy_from_slice(&source[from..][..len]);
        }
        14 => {
            let word = *page[at..].first_chunk().unwrap();
            page[at..].as_chunks_mut::<8>().0.fill(word);
        }
        _ => page[at..].copy_from_slice(&other[at..]),
    }
    page
}
