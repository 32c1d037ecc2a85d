//! The file that holds the stack's record. A write reaches it a little later, or not at all.

use vblk_supervisor_core::{Record, RecordFailure};

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Medium {
    #[default]
    Writable,
    /// A write fails, and voids the notes that were there.
    Full,
    /// A write fails, and leaves them.
    ReadOnly,
}

#[derive(Default)]
pub struct RecordFile {
    pub medium: Medium,
    pub stored: Record,
    /// The write that is under way. It is lost if the supervisor dies.
    pub unwritten: Option<Record>,
}

impl RecordFile {
    pub fn write(&mut self, record: Record) -> Result<(), RecordFailure> {
        let mut voided = self.stored.clone();
        voided.forget_notes();
        match self.medium {
            Medium::Writable => {
                self.stored = record;
                return Ok(());
            }
            Medium::Full => self.stored = voided.clone(),
            Medium::ReadOnly => {}
        }
        let message = "the record cannot be written".into();
        Err(RecordFailure { message, has_old_notes: self.stored != voided })
    }
}
