//! Members that stripe has made are mixed up, damaged, assembled, used, and assembled again.

use std::sync::LazyLock;

use serde_json::json;
use vblk_function::control::Making;
use vblk_stripe::Stripe;

use crate::damage::damage;
use crate::image::{Image, PAGE};
use crate::input::Input;
use crate::store::{Setup, Store};

const METADATA: u64 = 1 << 20;
const SIZE: u64 = 256 << 10;
const OFFSETS: [u64; 3] = [0, 60 << 10, SIZE];

static STRIPES: LazyLock<Vec<Vec<Image>>> = LazyLock::new(|| {
    let stripes =
        [(2, PAGE, Making::IfBlank), (3, 64 << 10, Making::IfBlank), (5, PAGE, Making::Always)];
    let make = |(members, chunk_size, making)| {
        open(vec![blank(); members], Some(chunk_size), making).unwrap().stop()
    };
    stripes.into_iter().map(make).collect()
});

fn blank() -> Image {
    Image { size: METADATA + SIZE, reserved: METADATA, ..Image::default() }
}

fn open(members: Vec<Image>, chunk_size: Option<u64>, making: Making) -> Option<Store> {
    let settings = json!({"chunk_size": chunk_size});
    Store::open::<Stripe>(
        members,
        Setup { settings, situation: Default::default(), exports: &[""], making, boot: 0 },
    )
    .ok()
}

/// Returns whether the damaged stripe opened.
pub fn stripe(bytes: &[u8]) -> bool {
    let stripes = &*STRIPES;
    crate::in_bounded_memory(bytes, |input| {
        let mut members = input.pick(stripes);
        for member in &mut members {
            if input.one_in(16) {
                let other = &stripes[input.below(stripes.len())];
                *member = input.pick(other);
            }
        }
        damage(&mut members, input);
        use_once(members, input).map(|members| use_once(members, input)).is_some()
    })
}

fn use_once(mut members: Vec<Image>, input: &mut Input) -> Option<Vec<Image>> {
    let member = input.below(members.len());
    match input.below(24) {
        12..16 => members.swap(0, member),
        16 | 17 => members.iter_mut().for_each(|it| it.size += SIZE),
        18 => drop(members.remove(member)),
        19 => members.push(blank()),
        20 => members[member] = blank(),
        21 => members[member].dead = true,
        22 => members[member].read_only = true,
        23 => members[member].size = input.pick(&[0, METADATA, METADATA + PAGE, 2 * METADATA]),
        _ => {}
    }
    let mut store = open(members, None, Making::IfBlank)?;
    (0..input.below(12)).for_each(|_| store.any_request(&OFFSETS, input));
    Some(store.kill())
}
