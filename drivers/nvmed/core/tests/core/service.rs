//! Controllers that behave, in every shape.

use std::time::Duration;

use fastrand::Rng;
use vblk_nvmed_core::partition::Partition;
use vblk_nvmed_core::{Run, Unusable, Volume};
use vblk_ring::{Op, Status};

use crate::commands::Media;
use crate::model::{DATA, Model, Shape};
use crate::{MIB, TICK, drive, open, run, with_rig};

fn random_shape(rng: &mut Rng) -> Shape {
    Shape {
        queues: rng.u16(1..4),
        vectors: rng.u16(1..5),
        max_entries: rng.choice([2, 3, 7, 64, 2048]).unwrap(),
        stride_shift: rng.u8(..6),
        mdts: rng.choice([0, 1, 2, 5, 9]).unwrap(),
        sgl: rng.bool(),
        shadow: rng.bool(),
        optional_commands: rng.bool(),
        ..Shape::default()
    }
}

/// Scatters `len` bytes over 1 MiB from `base`, in whole blocks or in the pages of one buffer.
fn scatter(rng: &mut Rng, base: usize, mut len: usize, block: usize) -> Vec<Run> {
    let (paged, mut runs) = (rng.bool(), Vec::new());
    let mut at = base + if rng.bool() { rng.usize(..1024) * 4 } else { 0 };
    while len > 0 {
        let whole = if paged { 4096 - at % 4096 } else { block * rng.usize(1..40) };
        runs.push(run(at, whole.min(len)));
        (at, len) = (at + whole, len.saturating_sub(whole));
        at += if paged { 4096 * rng.usize(..2) } else { 4 * rng.usize(..3) };
    }
    runs
}

#[test]
fn random_requests_move_the_right_bytes_on_controllers_of_any_shape() {
    let mut sgls = 0;
    for seed in 0..150 {
        let rng = &mut Rng::with_seed(seed);
        let (shape, shift) = (random_shape(rng), rng.choice([9, 9, 12]).unwrap());
        let boundary = rng.choice([0, 0, 7, 64]).unwrap();
        let model = Model::new(shape, [(77, Media { boundary, ..Media::new(4 * MIB, shift) })]);
        rng.fill(&mut model.data.borrow_mut());
        let gather = |runs: &[Run]| -> Vec<u8> {
            let parts = runs
                .iter()
                .map(|it| model.fetch(it.address.try_into().unwrap(), it.len.try_into().unwrap()));
            parts.flatten().collect()
        };
        let mut expected = vec![0; 4 * MIB];
        with_rig(&model, |rig| {
            for _ in 0..4 {
                // Eight at once, each in its own part of the drive and of memory.
                let mut reads = Vec::new();
                for lane in 0..8 {
                    let most = rng.choice([4096, 16 << 10, 400 << 10]).unwrap();
                    let len = rng.usize(1..=most >> shift) << shift;
                    let offset = lane * MIB / 2 + (rng.usize(..(100 << 10) >> shift) << shift);
                    let op = rng
                        .choice([Op::Read, Op::Read, Op::Write, Op::Write, Op::Zero, Op::Unmap])
                        .unwrap();
                    let runs =
                        scatter(rng, lane * MIB, if op.has_data() { len } else { 0 }, 1 << shift);
                    rig.submit(op, offset, len, &runs);
                    match op {
                        Op::Read => reads.push((offset..offset + len, runs)),
                        Op::Write => expected[offset..][..len].copy_from_slice(&gather(&runs)),
                        _ => expected[offset..][..len].fill(0),
                    }
                }
                assert_eq!(rig.finish().unwrap(), [Status::Ok; 8], "seed {seed}");
                for (range, runs) in reads {
                    assert!(gather(&runs) == expected[range], "seed {seed}");
                }
            }
        });
        let state = model.state();
        assert!(state.namespaces[&77].bytes == expected, "seed {seed}");
        assert_eq!(state.resets, 0, "seed {seed}");
        for (_, entry) in state.io.iter().filter(|(_, it)| it.opcode() == 2 && boundary != 0) {
            let ((start, count), boundary) = (entry.blocks(), usize::from(boundary));
            assert_eq!(start / boundary, (start + count - 1) / boundary, "seed {seed}");
        }
        sgls += state.io.iter().filter(|(_, entry)| entry.uses_sgl()).count();
    }
    assert!(sgls > 100, "{sgls}");
}

#[test]
fn longest_prp_lists_in_every_slot_at_once_stay_apart() {
    const LEN: usize = 270 << 10;
    let model = Model::new(
        Shape { mdts: 0, queues: 1, ..Shape::default() },
        [(1, Media::new(256 * LEN, 9))],
    );
    fastrand::Rng::with_seed(1).fill(&mut model.data.borrow_mut());
    let source = |index: usize| index * 8192 + 512;
    with_rig(&model, |rig| {
        (0..256)
            .for_each(|index| rig.submit(Op::Write, index * LEN, LEN, &[run(source(index), LEN)]));
        rig.turn().unwrap();
        model.run_for(TICK);
        assert_eq!(model.state().io.len(), 255, "every list is written before any is read");
        assert_eq!(model.state().io[0].1.blocks().1 * 512, 65 * 4096 - 512);
        assert_eq!(rig.finish().unwrap(), [Status::Ok; 256]);
    });
    for (index, stored) in model.state().namespaces[&1].bytes.chunks(LEN).enumerate() {
        assert!(stored == model.fetch(DATA + source(index), LEN), "request {index}");
    }
}

#[test]
fn client_is_confined_to_its_partition() {
    let model = drive(Shape::default());
    model.data.borrow_mut().fill(7);
    with_rig(&model, |rig| {
        let partition = Partition { number: 1, start: 100, blocks: 8, sound: true };
        rig.volume = Volume::part(rig.volume.namespace, &partition);
        for op in [Op::Read, Op::Write, Op::Zero, Op::Unmap, Op::Discard] {
            for (offset, len) in
                [(4096, 512), (512, 4096), (usize::MAX - 511, 1024), (4, 512), (0, 4)]
            {
                assert_eq!(rig.once(op, offset, len), Ok(Status::Invalid), "{op:?} {offset}");
            }
        }
        rig.submit(Op::Write, 0, 1024, &[run(0, 512)]);
        rig.submit(Op::Read, 0, 512, &[run(2, 512)]);
        rig.submit(Op::Read, 0, 512, &[run(0, 256), run(512, 256)]);
        rig.submit(Op::Holes, 0, 512, &[]);
        assert_eq!(rig.finish().unwrap(), [Status::Invalid; 4]);
        assert_eq!(rig.opcodes(), []);
        assert_eq!(rig.once(Op::Write, 0, 4096), Ok(Status::Ok));
        assert_eq!(rig.once(Op::Discard, 512, 1024), Ok(Status::Ok));
    });
    let state = model.state();
    let written = state.namespaces[&1].bytes.chunks(512).enumerate().filter(|(_, it)| it[0] == 7);
    assert_eq!(written.map(|(block, _)| block).collect::<Vec<_>>(), [100, 103, 104, 105, 106, 107]);
}

#[test]
fn only_what_the_drive_offers_is_sent() {
    for (offers, expected) in [(true, &[0x00, 0x09, 0x08, 0x08][..]), (false, &[0x01, 0x01])] {
        let model =
            drive(Shape { optional_commands: offers, volatile_cache: offers, ..Shape::default() });
        with_rig(&model, |rig| {
            for op in [Op::Flush, Op::Discard, Op::Zero, Op::Unmap] {
                assert_eq!(rig.once(op, 0, 8192), Ok(Status::Ok));
            }
            assert_eq!(rig.opcodes(), expected);
        });
        let deallocating = model.state().io.iter().rposition(|(_, it)| it.dword(12) >> 25 == 1);
        assert_eq!(deallocating, offers.then_some(3));
        assert!(!offers || model.state().io[2].1.dword(12) == 15);
    }
}

#[test]
fn namespaces_with_any_id_are_found_and_other_formats_are_named() {
    let plain = || Media::new(4096, 9);
    let ids = (1..1500).map(|index| index * 1000).chain([u32::MAX - 1]);
    let model = Model::new(Shape::default(), ids.clone().map(|id| (id, plain())));
    let odd = [
        (Media { metadata: 8, ..plain() }, Unusable::Metadata(8)),
        (Media { metadata: 8, protection: 1, ..plain() }, Unusable::Protection),
        (Media::new(1 << 16, 16), Unusable::BlockSize(16)),
        (Media::new(4096, 8), Unusable::BlockSize(8)),
    ];
    let controller = open(&model, 1).unwrap();
    assert_eq!(controller.namespace_ids().unwrap(), ids.collect::<Vec<_>>());
    assert_eq!(controller.namespace(u32::MAX - 1).unwrap().unwrap().blocks, 8);
    assert_eq!(controller.namespace(5), Ok(Err(Unusable::Inactive)));
    for (media, why) in odd {
        model.state().namespaces.insert(1000, media);
        assert_eq!(controller.namespace(1000), Ok(Err(why)));
    }
    assert_eq!(controller.drive().model, "A model [2J");

    for minor_version in [0, 1] {
        let old =
            Model::new(Shape { minor_version, ..Shape::default() }, [(2, plain()), (5, plain())]);
        assert_eq!(open(&old, 1).unwrap().namespace_ids().unwrap(), [2, 5]);
    }
}

#[test]
fn write_protected_namespace_is_only_read() {
    let model =
        Model::new(Shape::default(), [(1, Media { write_protected: true, ..Media::new(MIB, 9) })]);
    with_rig(&model, |rig| {
        assert_eq!(rig.once(Op::Write, 0, 512), Ok(Status::ReadOnly));
        assert_eq!(rig.once(Op::Read, 0, 512), Ok(Status::Ok));
    });
}

#[test]
fn batch_takes_one_doorbell_and_none_while_the_drive_polls_its_shadows() {
    for (shadow, polling, doorbells) in [(false, false, 20), (true, false, 20), (true, true, 0)] {
        let model = drive(Shape { shadow, queues: 1, ..Shape::default() });
        model.state().polling = polling;
        with_rig(&model, |rig| {
            model.run_for(TICK);
            // Enough to wrap around twice.
            for _ in 0..20 {
                (0..32).for_each(|_| rig.submit(Op::Read, 0, 4096, &[run(0, 4096)]));
                assert_eq!(rig.finish().unwrap(), [Status::Ok; 32]);
            }
        });
        assert_eq!(model.state().doorbells, doorbells);
    }
}

#[test]
fn busy_queue_takes_no_interrupts_and_idle_one_no_timer() {
    let model = drive(Shape { queues: 1, ..Shape::default() });
    with_rig(&model, |rig| {
        let reads = model.state().register_reads;
        (0..100).for_each(|_| assert_eq!(rig.once(Op::Read, 0, 512), Ok(Status::Ok)));
        assert_eq!(model.state().raised[1], 8);
        assert!(model.state().masked[1]);
        assert_eq!(model.state().register_reads, reads);
        assert!(rig.queues[0].prepare_to_sleep() && !model.state().masked[1]);
        assert_eq!(rig.queues[0].deadline(), None);

        rig.submit(Op::Read, 0, 512, &[run(0, 512)]);
        rig.turn().unwrap();
        assert!(rig.queues[0].prepare_to_sleep() && rig.queues[0].deadline().is_some());
        model.run_for(TICK);
        assert!(!rig.queues[0].prepare_to_sleep());
        assert_eq!(model.state().raised[1], 9);
    });
}

#[test]
fn requests_allocate_nothing() {
    let model = drive(Shape { queues: 1, sgl: true, ..Shape::default() });
    with_rig(&model, |rig| {
        let runs: Vec<_> = (0..32).map(|page| run(page * 8192, 4096)).collect();
        rig.answers.reserve(64);
        let mut allocations = 0;
        for _ in 0..20 {
            let measured = allocation_counter::measure(|| {
                rig.answers.clear();
                (0..32).for_each(|_| rig.submit(Op::Write, 0, 128 << 10, &runs));
                rig.turn().unwrap();
            });
            allocations += measured.count_total;
            model.run_for(TICK);
        }
        assert_eq!((allocations, rig.answers.len()), (0, 32));
    });
}

#[test]
fn health_event_is_read_and_a_standing_warning_is_not_asked_for_again() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        assert_eq!((rig.controller.warnings().count(), model.state().event_mask), (0, 0x11f));
        model.state().warnings = 0b100;
        model.raise_event(0x02_0001);
        rig.turn().unwrap();
        model.run_for(TICK);
        assert_eq!(rig.controller.warnings().collect::<Vec<_>>(), ["reliability is degraded"]);
        assert_eq!(model.state().event_mask, 0x11b);
        let health = rig.controller.health().unwrap();
        assert_eq!((health.celsius, health.spare_percent), (37, 97));

        // An error, and news of a namespace that is not ours.
        for event in [0x01_0000, 0x04_0002] {
            model.raise_event(event);
            rig.turn().unwrap();
            model.run_for(TICK);
        }
        assert!(model.state().event_request.is_some());
    });
}

#[test]
fn shutdown_deletes_the_queues_and_a_successor_starts_again() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        rig.controller.halt();
        rig.queues.iter_mut().for_each(|queue| _ = queue.turn(Duration::ZERO, |_, _| ()));
        rig.controller.shut_down(Duration::MAX).unwrap();
    });
    assert!(model.state().shut_down && model.state().admin.ends_with(&[0, 0, 4, 4]));
    assert_eq!(with_rig(&model, |rig| rig.once(Op::Read, 0, 512)), Ok(Status::Ok));
}
