#!/bin/sh
# Installs the latest codehamr release as $PREFIX/bin/codehamr (default ~/.local/bin/codehamr).
# Usage: install.sh [--zipapp]
# Nothing is replaced until the download has matched its SHA-256 sum and has run. No shell profile is edited.
set -eu

# Filled in when a release is built.
RELEASES_URL=""

fail() {
    printf 'install.sh: %s\n' "$1" >&2
    exit 1
}

have() {
    command -v "$1" >/dev/null 2>&1
}

# Prints nothing on a platform without a binary.
binary_name() {
    case $(uname -s) in
        Linux) system=linux ;;
        Darwin) system=macos ;;
        MINGW* | MSYS*) fail "on Windows, run install.cmd instead." ;;
        *) return 0 ;;
    esac
    case $(uname -m) in
        x86_64 | amd64) echo "codehamr-$system-amd64" ;;
        aarch64 | arm64) echo "codehamr-$system-arm64" ;;
    esac
}

download() {
    url=${releases%/}/latest/download/$1
    if have curl; then
        curl -fsSL --connect-timeout 30 --speed-limit 1 --speed-time 60 -o "$stage/$1" "$url"
    elif have wget; then
        wget -q -t 1 -O "$stage/$1" "$url"
    else
        fail "curl or wget is needed."
    fi || fail "could not download $url. Nothing was changed."
}

published_sum() {
    awk -v name="$1" '$2 == name || $2 == "*" name { print $1 }' "$stage/SHA256SUMS"
}

# Downloads and verifies an asset, and succeeds if it runs here. Sets $program and $version.
try_asset() {
    download "$1"
    program=$stage/$1
    if have sha256sum; then
        sum=$(sha256sum <"$program")
    elif have shasum; then
        sum=$(shasum -a 256 <"$program")
    else
        fail "sha256sum or shasum is needed to verify the download."
    fi || fail "could not compute the SHA-256 sum of $1. Nothing was changed."
    [ "${sum%% *}" = "$(published_sum "$1")" ] || fail "$1 does not match its SHA-256 sum. Nothing was changed."
    chmod 755 "$program" && version=$("$program" --version </dev/null) && [ "${version%% *}" = codehamr ]
}

try_binary() {
    if [ -z "$binary" ] || [ -z "$(published_sum "$binary")" ]; then
        echo "The release has no binary for $(uname -s) on $(uname -m); trying the zipapp." >&2
        return 1
    fi
    try_asset "$binary" && return
    echo "The binary does not run here; trying the zipapp." >&2
    echo "(It needs glibc on Linux, and a temporary folder that is not mounted noexec: TMPDIR names another.)" >&2
    return 1
}

# Whether the first `--version` line is that of a later version than the second.
is_newer() {
    printf '%s\n%s\n' "$1" "$2" | awk -F '[ .]' '
        /^codehamr [0-9]+\.[0-9]+\.[0-9]+$/ { rank[NR] = ($2 * 10000 + $3) * 10000 + $4 }
        END { exit !(rank[1] > rank[2]) }'
}

explain_path() {
    case :$PATH: in
        *:"$folder":* | *:"$folder"/:*)
            found=$(command -v codehamr) || return 0
            cmp -s "$found" "$folder/codehamr" || printf 'Note: %s comes earlier on your PATH.\n' "$found"
            ;;
        *)
            echo "That folder is not on your PATH. Add this line to your shell's profile, such as ~/.profile or ~/.zshrc:"
            # shellcheck disable=SC2016 # $PATH is for the user's shell to expand
            printf '    export PATH="%s:$PATH"\n' "$folder"
            ;;
    esac
}

main() {
    case $* in
        "" | --zipapp) ;;
        *) fail "usage: [PREFIX=DIR] install.sh [--zipapp]" ;;
    esac
    releases=${CODEHAMR_RELEASES_URL:-$RELEASES_URL}
    [ -n "$releases" ] || fail "this copy is not from a release. Set CODEHAMR_RELEASES_URL, or run: python3 build.py install"
    binary=$(binary_name)

    folder=${PREFIX:-$HOME/.local}
    folder=${folder%/}/bin
    case $folder in
        /*) ;;
        *) folder=$PWD/$folder ;;
    esac
    [ ! -d "$folder/codehamr" ] || fail "$folder/codehamr is a folder. Move it away or set PREFIX."
    # Staged beside the target, so that the last step is one rename.
    stage=$(mkdir -p "$folder" && mktemp -d "$folder/.codehamr.XXXXXX") ||
        fail "cannot write to $folder. Set PREFIX to a folder of your own. Nothing was changed."
    trap 'rm -rf "$stage"' EXIT
    trap 'exit 130' HUP INT TERM

    download SHA256SUMS
    if [ $# -gt 0 ] || ! try_binary; then
        try_asset codehamr.pyz || fail "the zipapp does not run here: it needs python3, 3.9 or later. Nothing was changed."
    fi
    installed=$("$folder/codehamr" --version </dev/null 2>/dev/null) || installed=
    if is_newer "$installed" "$version"; then
        echo "Kept $installed, which is newer than the release ($version). To go back, delete $folder/codehamr first."
        return
    fi
    mv -f "$program" "$folder/codehamr" || fail "could not replace $folder/codehamr."
    printf 'Installed %s as %s\n' "$version" "$folder/codehamr"
    explain_path
}

# The braces keep a script that was cut off on its way through a pipe from running at all.
{ main "$@"; }
