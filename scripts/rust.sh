# shellcheck shell=sh
# For other scripts to source: gets a C linker and a Rust that is new enough, where they are missing.

has_rust() { [ "$(rustc --version 2>/dev/null | cut -d . -f 2 | grep . || echo 0)" -ge 91 ]; }

apt_install() {
    if [ "$(id -u)" = 0 ]; then sudo=; else sudo=sudo; fi
    $sudo apt-get -qq update || true
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get -qq install -y --no-install-recommends "$@"
}

command -v cc >/dev/null || apt_install gcc libc6-dev
has_rust || PATH=${CARGO_HOME:-$HOME/.cargo}/bin:$PATH
if ! has_rust; then
    if command -v rustup >/dev/null; then
        rustup toolchain install stable
        export RUSTUP_TOOLCHAIN=stable
    else
        command -v curl >/dev/null || apt_install curl ca-certificates
        installer=$(curl --proto =https -sSf https://sh.rustup.rs)
        sh -c "$installer" rustup -y >&2
    fi
    hash -r
fi
