//! Controllers that misbehave. The model itself fails any test in which a doorbell is rung during
//! a reset or off its stride, or in which a wait does not end.

use std::time::Duration;

use fastrand::Rng;
use vblk_nvmed_core::Error;
use vblk_ring::{Op, Status};

use crate::commands::Media;
use crate::model::{DATA, Fate, Harm, Model, Shape, State};
use crate::{MIB, Rig, TICK, drive, open, run, with_rig};

const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

/// The outcome of one write after `harm`, with how many whole seconds it took.
fn write_after(shape: Shape, harm: impl FnOnce(&mut State)) -> (Result<Status, Error>, u64, Model) {
    let model = drive(shape);
    model.data.borrow_mut().fill(7);
    let result = with_rig(&model, |rig| {
        harm(&mut model.state());
        rig.once(Op::Write, 512, 512).inspect_err(|_| assert_eq!(rig.answers, []))
    });
    assert!(result != Ok(Status::Ok) || model.state().namespaces[&1].bytes[512] == 7);
    (result, model.time.get().as_secs(), model)
}

#[test]
fn drive_that_vanishes_fails_at_once_and_answers_nothing() {
    let (result, took, model) = write_after(Shape::default(), |state| state.gone = true);
    assert_eq!((result, took), (Err(Error::Gone), 0));
    assert_eq!(open(&model, 1).err(), Some(Error::Gone));
}

#[test]
fn every_wait_ends_whenever_the_drive_vanishes_or_goes_silent() {
    let harms: [Harm; 4] = [
        |state| state.gone = true,
        |state| (state.frozen, state.deaf_admin, state.deaf_io) = (true, true, true),
        |state| (state.deaf_admin, state.deaf_io) = (true, true),
        |state| (state.fatal, state.frozen) = (true, true),
    ];
    // Bring-up, a read, a reset with its replay, and a shutdown.
    let life = |model: &Model| {
        let controller = &open(model, 2)?;
        let namespace = controller.namespace(controller.namespace_ids()?[0])?.unwrap();
        controller.claim(namespace)?;
        let mut queues = controller.take_queues();
        controller.halt();
        assert!(controller.read_block(&mut queues, namespace, 0, &mut [0; 512])?);
        controller.halt();
        queues.iter_mut().for_each(|queue| _ = queue.turn(Duration::ZERO, |_, _| ()));
        controller.shut_down(Duration::MAX)
    };
    let unharmed = drive(Shape::default());
    life(&unharmed).unwrap();
    let whole: u64 = unharmed.time.get().as_millis().try_into().unwrap();
    assert!(whole > 30);
    for (moment, harm) in (0..whole - 1).flat_map(|moment| harms.map(|harm| (moment, harm))) {
        let model = drive(Shape::default());
        model.state().doom = Some((Duration::from_millis(moment), harm));
        let result = life(&model);
        // A drive that takes no commands can still be shut down through its registers.
        assert!(result.is_err() || model.state().shut_down, "at {moment} ms");
        assert!(model.time.get() < seconds(120), "at {moment} ms: {result:?}");
    }
}

#[test]
fn waits_for_readiness_follow_cap_to() {
    for (timeout, expected) in [(122, None), (118, Some(Error::Slow("become ready")))] {
        let model = drive(Shape { timeout, slowness: seconds(60), ..Shape::default() });
        assert_eq!(open(&model, 1).err(), expected);
        assert_eq!(model.time.get().as_secs(), if expected.is_some() { 59 } else { 60 });
    }
}

#[test]
fn successor_lets_a_half_enabled_controller_come_up_before_it_stops_it() {
    let model =
        drive(Shape { timeout: 1, slowness: Duration::from_millis(700), ..Shape::default() });
    assert!(open(&model, 1).is_err());
    model.state().shape.timeout = 4;
    assert_eq!(with_rig(&model, |rig| rig.once(Op::Read, 0, 512)), Ok(Status::Ok));
    assert_eq!(model.state().resets, 1);
}

#[test]
fn doorbells_outside_the_registers_are_refused() {
    let model = drive(Shape { stride_shift: 15, ..Shape::default() });
    assert!(matches!(open(&model, 1), Err(Error::Unsupported(why)) if why.contains("doorbells")));
    // Two pairs fit, and then the shadows do not.
    let model = drive(Shape { stride_shift: 9, shadow: true, ..Shape::default() });
    assert_eq!(open(&model, 4).unwrap().take_queues().len(), 2);
    assert_eq!(model.state().shadows, None);
}

#[test]
fn overdue_command_is_aborted_and_sent_again() {
    let (result, took, model) =
        write_after(Shape::default(), |it| it.fates.push_back(Fate::HangUntilAborted));
    assert_eq!((result, took, model.state().resets), (Ok(Status::Ok), 30, 0));
}

#[test]
fn command_that_no_abort_brings_back_is_sent_again_after_a_reset() {
    let shape = Shape { slowness: seconds(2), shadow: true, stride_shift: 3, ..Shape::default() };
    let (result, took, model) = write_after(shape, |state| state.fates.push_back(Fate::Hang));
    assert_eq!((result, took), (Ok(Status::Ok), 2 + 35 + 2 + 2));
    let state = model.state();
    assert!(state.resets == 1 && state.admin.contains(&0x08) && state.event_request.is_some());
}

#[test]
fn drive_that_resets_well_but_serves_nothing_is_given_up() {
    let (result, took, model) = write_after(Shape::default(), |state| state.deaf_io = true);
    assert_eq!((result, took / 35, model.state().resets), (Err(Error::Silent), 3, 3));
}

#[test]
fn reset_waits_for_a_worker_that_may_still_ring() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        model.state().fates.push_back(Fate::Hang);
        (0..2).for_each(|_| rig.submit(Op::Read, 0, 512, &[run(0, 512)]));
        let slow = rig.queues.pop().unwrap();
        while model.time.get() < seconds(60) {
            rig.turn().unwrap();
            model.run_for(TICK);
        }
        assert_eq!(model.state().resets, 0);
        rig.queues.push(slow);
        assert_eq!(rig.finish().unwrap(), [Status::Ok; 2]);
        assert_eq!(model.state().resets, 1);
    });
}

#[test]
fn admin_command_that_hangs_ends_in_a_reset_and_io_goes_on() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        model.state().deaf_admin = true;
        assert_eq!(rig.controller.health(), Err(Error::Silent));
        assert_eq!(rig.controller.health(), Err(Error::Resetting));
        model.state().deaf_admin = false;
        rig.turn().unwrap();
        assert_eq!(rig.once(Op::Read, 0, 512), Ok(Status::Ok));
        assert!(rig.controller.health().is_ok() && model.state().resets == 1);
    });
}

#[test]
fn unknown_and_repeated_completions_end_no_request() {
    let model = drive(Shape { queues: 1, ..Shape::default() });
    with_rig(&model, |rig| {
        model.state().fates.extend([Fate::CompleteTwice, Fate::HangUntilAborted]);
        assert_eq!(rig.once(Op::Read, 0, 512), Ok(Status::Ok));
        // The next command is in the same slot, and is not to be ended by these.
        rig.submit(Op::Read, 0, 512, &[run(0, 512)]);
        let old = model.state().io[0].1.id();
        for (queue, id) in [(1, old), (1, 0xffff), (1, 0x0105), (0, 0x1234), (0, 0x4003)] {
            rig.turn().unwrap();
            model.run_for(TICK);
            model.complete(&mut model.state(), queue, id, 0, 0);
        }
        rig.turn().unwrap();
        assert_eq!((rig.answers.len(), model.state().held.len()), (0, 1));
        assert_eq!(rig.finish().unwrap(), [Status::Ok]);
        assert!(rig.controller.health().is_ok());
    });
}

#[test]
fn only_errors_that_may_pass_are_retried() {
    for (failures, expected, sent) in [
        (&[0x082; 4][..], Status::Ok, 5),
        (&[0x006; 9], Status::Io, 5),
        (&[0x4006], Status::Io, 1),
        (&[0x280], Status::Io, 1),
        (&[0x4081], Status::NoSpace, 1),
    ] {
        let fates = failures.iter().copied().map(Fate::Fail);
        let (result, _, model) = write_after(Shape::default(), |state| state.fates.extend(fates));
        assert_eq!((result, model.state().io.len()), (Ok(expected), sent));
    }
}

#[test]
fn request_with_a_failed_part_ends_only_when_the_drive_has_let_go_of_the_others() {
    let model = drive(Shape { mdts: 1, ..Shape::default() });
    with_rig(&model, |rig| {
        model.state().fates.extend([Fate::Fail(0x281), Fate::HangUntilAborted]);
        assert_eq!(rig.once(Op::Read, 0, 32 << 10), Ok(Status::Io));
        assert!(model.state().held.is_empty() && model.time.get() > seconds(30));
    });
}

#[test]
fn zeros_are_written_once_write_zeroes_has_failed_or_hung() {
    for fate in [Fate::Fail(0x4002), Fate::Fail(0x006), Fate::HangUntilAborted, Fate::Hang] {
        let model = drive(Shape { queues: 1, mdts: 1, ..Shape::default() });
        model.state().namespaces.get_mut(&1).unwrap().bytes.fill(7);
        with_rig(&model, |rig| {
            // The second of the four commands that this takes.
            model.state().fates.extend([Fate::CompleteTwice, fate]);
            assert_eq!(rig.once(Op::Unmap, 512, 32 << 10), Ok(Status::Ok), "{fate:?}");
            assert_eq!(rig.once(Op::Zero, 512 + (32 << 10), 512), Ok(Status::Ok));
            assert_eq!(rig.opcodes(), [8, 8, 8, 8, 1, 1, 1, 1, 1], "{fate:?}");
        });
        let expected = [&[7; 512][..], &[0; (32 << 10) + 512], &[7; 512]].concat();
        assert!(model.state().namespaces[&1].bytes.starts_with(&expected), "{fate:?}");
    }
}

#[test]
fn failed_flush_is_final() {
    let model = drive(Shape { queues: 1, ..Shape::default() });
    with_rig(&model, |rig| {
        model.state().fates.push_back(Fate::Fail(0x006));
        (0..2).for_each(|_| rig.submit(Op::Flush, 0, 0, &[]));
        assert!(matches!(rig.finish(), Err(Error::FlushFailed(_))));
        assert_eq!(rig.answers, [(0, Status::Io), (1, Status::Io)]);
        assert_eq!(rig.opcodes(), [0, 0]);
    });
}

#[test]
fn flush_that_fails_just_before_a_reset_is_not_sent_again() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        model.state().fates.push_back(Fate::Fail(0x280));
        rig.submit(Op::Flush, 0, 0, &[]);
        rig.turn().unwrap();
        model.run_for(TICK);
        rig.controller.halt();
        assert!(matches!(rig.finish(), Err(Error::FlushFailed(_))));
        assert!(rig.opcodes() == [0] && model.state().failed_at.is_some());
    });
}

#[test]
fn fatal_error_is_on_record_before_a_reset_hides_it() {
    let (.., model) = write_after(Shape::default(), |state| state.fatal = true);
    assert_eq!(model.state().failed_at, Some(0));
}

#[test]
fn drive_that_may_have_lost_its_cache_or_is_another_is_not_served_again() {
    let cases: [(Harm, _, _); 6] = [
        (|state| state.fatal = true, Error::CacheLost("had a fatal error"), true),
        (|state| state.power_cycles += 1, Error::CacheLost("lost its power"), true),
        (|state| state.serial = "S2", Error::Replaced, false),
        (|state| state.shape.mdts = 1, Error::Replaced, false),
        (|state| state.namespaces.get_mut(&1).unwrap().guid = 9, Error::NamespaceChanged(1), false),
        (
            |state| state.namespaces.get_mut(&1).unwrap().shift = 12,
            Error::NamespaceChanged(1),
            false,
        ),
    ];
    for (harm, error, needs_a_cache) in cases {
        for volatile_cache in [true, false] {
            let (result, ..) = write_after(Shape { volatile_cache, ..Shape::default() }, |state| {
                state.fates.push_back(Fate::Hang);
                harm(state);
            });
            assert_eq!(
                result,
                if needs_a_cache && !volatile_cache { Ok(Status::Ok) } else { Err(error) }
            );
        }
    }
}

#[test]
fn namespace_may_grow_but_not_shrink() {
    let model = drive(Shape::default());
    with_rig(&model, |rig| {
        for (len, expected) in [(8 * MIB, Ok(())), (MIB, Err(Error::NamespaceChanged(1)))] {
            model.state().namespaces.insert(1, Media::new(len, 9));
            model.run_for(TICK);
            model.raise_event(0x04_0002);
            assert_eq!(rig.turn(), expected);
        }
    });
}

fn write_and_read_back(rig: &mut Rig, rng: &mut Rng) {
    const LEN: usize = 24 << 10;
    rng.fill(&mut rig.model.data.borrow_mut()[..20 * LEN]);
    for (op, base) in [(Op::Write, 0), (Op::Read, MIB)] {
        let fates = [Fate::Hang, Fate::HangUntilAborted, Fate::CompleteTwice, Fate::Fail(0x006)];
        rig.model.state().fates = (0..rng.usize(..3)).map(|_| rng.choice(fates).unwrap()).collect();
        (0..20).for_each(|at| rig.submit(op, at * LEN, LEN, &[run(base + at * LEN, LEN)]));
        assert_eq!(rig.finish().unwrap(), [Status::Ok; 20]);
    }
    assert!(rig.model.fetch(DATA, 20 * LEN) == rig.model.fetch(DATA + MIB, 20 * LEN));
}

#[test]
fn load_comes_through_any_mix_of_hangs_errors_and_resets() {
    let mut resets = 0;
    for seed in 0..40 {
        let rng = &mut Rng::with_seed(seed);
        let (max_entries, shadow, sgl) = (rng.u16(8..300), rng.bool(), rng.bool());
        let model = drive(Shape { max_entries, shadow, sgl, mdts: 2, ..Shape::default() });
        with_rig(&model, |rig| (0..4).for_each(|_| write_and_read_back(rig, rng)));
        resets += model.state().resets;
    }
    assert!(resets > 20, "{resets}");
}
