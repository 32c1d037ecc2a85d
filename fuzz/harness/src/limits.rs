//! The limits of the pool's and the mirror's formats, on blocks that are forged to reach them.

use std::sync::Arc;

use serde_json::json;
use vblk_function::Function;
use vblk_function::control::{Making, Situation};
use vblk_function::store::Block;
use vblk_mirror::Mirror;
use vblk_ring::Op;
use vblk_snap::Snap;
use zerocopy::{FromBytes, IntoBytes};

use crate::image::Image;
use crate::store::{Setup, Store};

/// Makes a store, replaces words in the body of each block of a kind, and opens it again.
fn reopen<F: Function>(
    children: usize,
    magic: &[u8; 8],
    fields: &[(usize, u64)],
) -> Result<(), String> {
    let settings = json!({"fail_when_full": true, "log_blocks": 1});
    let situation = Situation {
        volumes: [("web".into(), 128 << 10)].into(),
        sums_bytes: (magic == b"vblkmirr").then_some(64 << 10),
        ..Situation::default()
    };
    let setup = |making| Setup {
        settings: settings.clone(),
        situation: situation.clone(),
        exports: &["web"],
        making,
        boot: 0,
    };
    let blank = vec![Image { size: 1 << 40, ..Image::default() }; children];
    let mut store = Store::open::<F>(blank, setup(Making::IfBlank))?;
    store.request(store.edges[0], Op::Write, 0, 4096);
    let mut images = store.stop();
    if magic == b"vblkplog" {
        let mut store = Store::open::<F>(images, setup(Making::Never))?;
        store.request(store.edges[0], Op::Write, 64 << 10, 4096);
        images = store.kill();
    }
    for page in images.iter_mut().flat_map(|image| image.pages.values_mut()) {
        let block = Block::mut_from_bytes(Arc::make_mut(page).as_mut_slice()).unwrap();
        if block.magic == *magic {
            for (offset, value) in fields {
                block.words.as_mut_bytes()[*offset..][..8].copy_from_slice(&value.to_le_bytes());
            }
            block.sealed();
        }
    }
    Store::open::<F>(images, setup(Making::Never)).map(drop)
}

#[test]
fn pool_past_a_limit_is_refused() {
    let header = |fields: &[_]| reopen::<Snap>(1, b"vblkpool", fields).is_ok();
    assert!(header(&[]));
    // The cluster size, the log's blocks and the directory's depth, in a pool that holds nothing.
    let empty = [(16, 0), (24, 0), (32, 0), (40, 1)];
    for (offset, most, past) in [(0, 16 << 20, 32 << 20), (8, 1024, 1025), (40, 5, 6)] {
        let with = |value| header(&[&empty[..], &[(offset, value)]].concat());
        assert!(with(most) && !with(past), "the field at {offset}");
    }

    let volumes = |count: u64| reopen::<Snap>(1, b"vblkpool", &[(40, count << 32 | 1)]);
    assert!(volumes(65_536).unwrap_err().contains("its list of volumes cannot be read"));
    assert!(volumes(65_537).unwrap_err().contains("its header makes no sense"));

    // A volume's size and its depth.
    let volume = |size, depth| reopen::<Snap>(1, b"vblknode", &[(72, size), (88, depth)]).is_ok();
    assert!(volume(1 << 50, 5) && !volume((1 << 50) + 512, 5) && !volume(1 << 50, 6));
}

#[test]
fn mirror_past_a_limit_is_refused() {
    let header = |fields: &[_]| reopen::<Mirror>(2, b"vblkmirr", fields).is_ok();
    // The region size, the size, where the sums begin and how far they reach, and the number of legs.
    let regions = |count: u64| {
        header(&[(24, 4096), (32, 4096 * count), (4016, (1 << 20) + 4096 * count), (4024, 0)])
    };
    assert!(regions(8_193_024) && !regions(8_193_025));
    assert!(header(&[(24, 1 << 40)]) && !header(&[(24, 1 << 41)]));
    assert!(header(&[(48, 4)]) && !header(&[(48, 5)]));
}

#[test]
fn log_record_past_the_end_of_its_volume_is_refused() {
    let index = |index| reopen::<Snap>(1, b"vblkplog", &[(32, index)]);
    assert_eq!(index(1), Ok(()));
    for past in [2, u64::MAX] {
        assert!(index(past).unwrap_err().contains("its log cannot be replayed"));
    }
}
