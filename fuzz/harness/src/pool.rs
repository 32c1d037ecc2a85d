//! A pool that snap has made is damaged, opened, used, and opened again.

use std::sync::LazyLock;

use serde_json::{Value, json};
use vblk_function::control::{Making, Situation};
use vblk_ring::{Op, Status};
use vblk_snap::Snap;

use crate::damage::damage;
use crate::image::{Image, PAGE};
use crate::input::Input;
use crate::store::{Setup, Store};

const LOG_BLOCKS: u64 = 16;
/// With 4 KiB clusters, a map of three levels.
const BIG: u64 = 4 << 30;
const SMALL: u64 = 1 << 20;
const OFFSETS: [u64; 6] = [0, 4 * PAGE, 64 * PAGE, 8 << 20, 2 << 30, BIG - PAGE];
const EXPORTS: [&str; 6] = ["big", "small", "copy", "big@old", "big@new", "small@29"];

static POOLS: LazyLock<Vec<Vec<Image>>> = LazyLock::new(|| {
    let shapes = [(4096, 8 << 20), (4096, 448 << 10), (16_384, 8 << 20)];
    shapes.into_iter().flat_map(|(cluster_size, size)| make(cluster_size, size)).collect()
});

fn setup(volumes: Value, making: Making, boot: u128) -> Setup<'static> {
    let settings = json!({"fail_when_full": true, "log_blocks": LOG_BLOCKS});
    let volumes = serde_json::from_value(volumes).unwrap();
    let situation = Situation { volumes, ..Situation::default() };
    Setup { settings, situation, exports: &EXPORTS, making, boot }
}

fn snapshot(store: &mut Store, names: &[String]) -> bool {
    store.command("create", json!({"snapshots": names, "time": 1}))
}

/// One pool with a log that is committed in part, and the same after a clean stop.
fn make(cluster_size: u32, size: u64) -> [Vec<Image>; 2] {
    let volumes = json!({"big": BIG, "small": SMALL});
    let blank = Image { size, reserved: 3 * PAGE, ..Image::default() };
    let mut first = setup(volumes.clone(), Making::IfBlank, 0);
    first.settings["cluster_size"] = cluster_size.into();
    let mut store = Store::open::<Snap>(vec![blank], first).unwrap();
    let (big, small) = (store.edges[0], store.edges[1]);
    let succeed = |store: &mut Store, edge, op, offset| {
        assert_eq!(store.request(edge, op, offset, 4 * PAGE), Status::Ok);
    };
    OFFSETS.into_iter().for_each(|offset| succeed(&mut store, big, Op::Write, offset));
    (0..6).for_each(|page| succeed(&mut store, small, Op::Write, page * PAGE));
    // More than one leaf of the directory holds.
    let names: Vec<_> = (0..30).map(|n| format!("small@{n}")).chain(["big@old".into()]).collect();
    assert!(snapshot(&mut store, &names));

    let mut store = Store::open::<Snap>(store.stop(), setup(volumes, Making::Never, 0)).unwrap();
    succeed(&mut store, big, Op::Write, 0);
    succeed(&mut store, big, Op::Discard, OFFSETS[2]);
    assert!(snapshot(&mut store, &["big@new".into()]));
    assert!(store.command("clone", json!({"snapshot": "big@old", "volume": "copy"})));
    assert!(store.command("delete", "small@7".into()));
    succeed(&mut store, big, Op::Write, OFFSETS[4]);
    succeed(&mut store, big, Op::Flush, 0);
    succeed(&mut store, small, Op::Write, PAGE);
    succeed(&mut store, small, Op::Discard, 0);
    assert!(store.command("check", Value::Null));
    [store.router.files.0.clone(), store.stop()]
}

/// Returns whether the damaged pool opened.
pub fn pool(bytes: &[u8]) -> bool {
    let pools = &*POOLS;
    crate::in_bounded_memory(bytes, |input| {
        let mut images = input.pick(pools);
        damage(&mut images, input);
        let size = images[0].size;
        images[0].size = input.mostly(&[size]) / PAGE * PAGE;
        images[0].read_only = input.one_in(16);
        use_once(images, input).map(|images| use_once(images, input)).is_some()
    })
}

fn use_once(images: Vec<Image>, input: &mut Input) -> Option<Vec<Image>> {
    let volumes = if input.one_in(4) { json!({"small": BIG, "third": SMALL}) } else { json!({}) };
    let boot = input.one_in(3).into();
    let mut store = Store::open::<Snap>(images, setup(volumes, Making::IfBlank, boot)).ok()?;
    assert!(store.command("list", Value::Null));
    for step in 0..input.below(32) {
        match input.below(20) {
            19 => _ = store.command("check", Value::Null),
            18 => {
                let names = [(); 2].map(|()| input.pick(&EXPORTS));
                store.command("diff", json!({"names": names, "offset": input.pick(&OFFSETS)}));
            }
            17 => _ = store.command("rollback", input.pick(&EXPORTS[3..]).into()),
            16 => {
                let (snapshot, volume) = (input.pick(&EXPORTS[3..]), format!("c{step}"));
                store.command("clone", json!({"snapshot": snapshot, "volume": volume}));
            }
            15 => _ = snapshot(&mut store, &[format!("{}@n{step}", input.pick(&EXPORTS[..3]))]),
            14 => {
                _ = store.command(
                    "delete",
                    input
                        .pick(&["small@3", "small@29", "big@old", "big@new", "third", "copy"])
                        .into(),
                )
            }
            _ => store.any_request(&OFFSETS, input),
        }
    }
    store.rest();
    Some(if input.one_in(2) { store.kill() } else { store.stop() })
}
