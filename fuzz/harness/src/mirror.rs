//! Legs that mirror has made are mixed up, damaged, assembled, used, and assembled again.

use std::sync::LazyLock;

use serde_json::json;
use vblk_function::control::{Force, Making, Situation};
use vblk_mirror::Mirror;
use vblk_ring::{Op, Status};

use crate::damage::damage;
use crate::image::{Image, PAGE};
use crate::input::Input;
use crate::store::{Setup, Store};

const METADATA: u64 = 1 << 20;
const SIZE: u64 = 256 << 10;
const OFFSETS: [u64; 3] = [0, 64 << 10, SIZE - PAGE];

static MIRRORS: LazyLock<Vec<Vec<Image>>> = LazyLock::new(|| {
    let mirrors = [(2, Making::IfBlank), (3, Making::IfBlank), (4, Making::Always)];
    mirrors.into_iter().flat_map(|(legs, making)| make(legs, making)).collect()
});

fn blank() -> Image {
    Image { size: METADATA + SIZE + PAGE, reserved: METADATA, ..Image::default() }
}

fn open(legs: Vec<Image>, force: Option<String>, making: Making) -> Option<Store> {
    let settings = json!({"region_size": 32 << 10});
    let force = force.map(|leg| Force { leg, is_preview: false });
    let situation = Situation { force, sums_bytes: Some(64 << 10), ..Situation::default() };
    Store::open::<Mirror>(legs, Setup { settings, situation, exports: &[""], making, boot: 0 }).ok()
}

/// One mirror in the midst of writing, at rest, and after a leg has failed.
fn make(legs: usize, making: Making) -> [Vec<Image>; 3] {
    let mut store = open(vec![blank(); legs], None, making).unwrap();
    let write = |store: &mut Store, offset| {
        assert_eq!(store.request(store.edges[0], Op::Write, offset, PAGE), Status::Ok);
        store.router.files.0.clone()
    };
    write(&mut store, OFFSETS[0]);
    let dirty = write(&mut store, OFFSETS[1]);
    store.rest();
    let clean = store.router.files.0.clone();
    store.router.files.0[0].dead = true;
    let mut degraded = write(&mut store, OFFSETS[2]);
    degraded[0].dead = false;
    [dirty, clean, degraded]
}

/// Returns whether the damaged mirror opened.
pub fn mirror(bytes: &[u8]) -> bool {
    let mirrors = &*MIRRORS;
    crate::in_bounded_memory(bytes, |input| {
        let mut legs = input.pick(mirrors);
        for leg in &mut legs {
            if input.one_in(8) {
                let other = &mirrors[input.below(mirrors.len())];
                *leg = input.pick(other);
            }
        }
        damage(&mut legs, input);
        use_once(legs, input).map(|legs| use_once(legs, input)).is_some()
    })
}

fn use_once(mut legs: Vec<Image>, input: &mut Input) -> Option<Vec<Image>> {
    let count = legs.len();
    let leg = input.below(count);
    match input.below(16) {
        9 => legs.swap(0, leg),
        10 if count > 2 => drop(legs.remove(leg)),
        11 if count < vblk_ring::MAX_LEGS => legs.push(blank()),
        12 => legs[leg] = blank(),
        13 => legs[leg].dead = true,
        14 => legs[leg].read_only = true,
        15 => legs[leg].size = input.pick(&[0, METADATA, METADATA + PAGE, 2 * METADATA]),
        _ => {}
    }
    let force = input.one_in(6).then(|| input.below(count).to_string());
    let mut store = open(legs, force, Making::IfBlank)?;
    for _ in 0..input.below(12) {
        match input.below(12) {
            10 => _ = store.command("force", json!({"leg": input.below(count).to_string()})),
            11 => store.rest(),
            _ => store.any_request(&OFFSETS, input),
        }
    }
    store.rest();
    Some(if input.one_in(2) { store.kill() } else { store.stop() })
}
