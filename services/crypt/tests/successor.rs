//! A process that starts with nothing but its predecessor's keep.

use std::time::Duration;

use serde_json::{Value, json};
use vblk_function::control::{Child, KEEP_BYTES, Making, Report};
use vblk_function::{Environment, Geometry, OWN_BYTES, Op, Runner, Start, Status};
use vblk_os::Slice;
use vblk_ring::{CHANNEL_BYTES, Channel, Side, ToFunction, ToRouter};

const MIB: u64 = 1 << 20;

/// Opens crypt on a child of `size` bytes, and returns the size that it offers. With a secret the
/// child is new. Without one nothing may be read or written.
fn open(keep: &Slice, settings: &Value, size: u64, secret: Option<&[u8]>) -> Result<u64, String> {
    let fresh = secret.is_some();
    let geometry =
        Geometry { size, block_size: 512, granularity: 512, read_only: false, unmaps: true, fresh };
    let start = Start {
        name: "secret".into(),
        settings: settings.clone(),
        children: vec![Child { name: "a".into(), geometry: Ok(geometry) }],
        exports: vec![String::new()],
        making: if fresh { Making::IfBlank } else { Making::Never },
        boot: 1,
        transforms: true,
    };
    let [ring, own] = [CHANNEL_BYTES, OWN_BYTES].map(|len| Slice::anonymous(len).unwrap());
    let mut router = Channel::new(ring.clone().into_words(), Side::Router).unwrap();
    let (keep, secret) = (keep.clone(), secret.map(|it| it.to_vec().into()));
    let environment = Environment {
        remembered: Default::default(),
        ring,
        own,
        pools: None,
        keep,
        sums: None,
        secret,
        random: fastrand::fill,
    };
    let mut runner = Runner::new::<vblk_crypt::Crypt>(start, environment).unwrap();
    for _ in 0..1000 {
        runner.turn(Duration::ZERO).unwrap();
        let _ = runner.publish();
        match runner.take_reports().pop() {
            Some(Report::Ready(offer)) => return Ok(offer.exports[0].clone()?.size),
            Some(other) => return Err(format!("{other:?}")),
            None => {}
        }
        while let Some(entry) = router.pop().unwrap() {
            if let ToRouter::Own(own) = ToRouter::decode(entry).unwrap() {
                assert!(fresh || own.op == Op::Flush);
                let done = ToFunction::Done { ticket: own.ticket, status: Status::Ok };
                assert!(router.push(&done.encode()));
            }
        }
        let _ = router.publish();
    }
    panic!("it never opens")
}

fn settings(format: &str) -> Value {
    json!({
        "plain": format == "plain", "luks1": format == "luks1",
        "pbkdf": "pbkdf2", "iterations": 1000, "allow_discards": false,
    })
}

#[test]
fn a_successor_on_a_larger_child_offers_the_larger_size() {
    for (format, header) in [("plain", 0), ("luks1", 2 * MIB), ("luks2", 16 * MIB)] {
        let (keep, mut settings) = (Slice::anonymous(KEEP_BYTES).unwrap(), settings(format));
        assert_eq!(open(&keep, &settings, 20 * MIB, Some(&[1; 64])), Ok(20 * MIB - header));
        settings["allow_discards"] = true.into();
        for size in [30 * MIB + 512, 1 << 40] {
            assert_eq!(open(&keep, &settings, size, None), Ok(size - header), "{format}");
        }
    }
}

#[test]
fn a_successor_refuses_settings_that_the_open_volume_does_not_have() {
    let keep = Slice::anonymous(KEEP_BYTES).unwrap();
    open(&keep, &settings("luks2"), 20 * MIB, Some(b"key")).unwrap();
    assert_eq!(open(&keep, &settings("luks1"), 20 * MIB, None), Ok(4 * MIB));
    let mut larger = settings("luks2");
    larger["sector_size"] = 4096.into();
    for (settings, words) in [(settings("plain"), "`format`"), (larger, "made with 512")] {
        assert!(open(&keep, &settings, 20 * MIB, None).unwrap_err().contains(words));
    }
}
