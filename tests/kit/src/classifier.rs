//! Classifiers, compiled by the real clang.

use std::path::Path;

use crate::Stack;

/// Makes `NAME.o` in the stack's folder, from the example of that name.
#[track_caller]
pub fn example(stack: &Stack, name: &str) {
    compile(stack, name, &format!("#include \"{name}.c\""));
}

/// The same from this source, which has the header.
#[track_caller]
pub fn compile(stack: &Stack, name: &str, source: &str) {
    let examples = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../classifiers");
    stack.write(&format!("{name}.src"), format!("#include \"vblk.h\"\n{source}\n"));
    let line =
        format!("clang -target bpf -O2 -Wall -Wextra -Werror -x c -c {name}.src -o {name}.o -I");
    stack.tool(&line).arg(examples).ok();
}
