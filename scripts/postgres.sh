#!/usr/bin/env bash
# Prints a folder with PostgreSQL's server programs, installing them first if there are none.
# An argument asks for that major version, such as 11, whose catalog YugabyteDB 2024.2 has.
set -euo pipefail

# Under root the server runs as nobody, who cannot see into root's home folder.
if [ "$(id -u)" = 0 ]; then cache=/opt/yb-extract; else cache=${XDG_CACHE_HOME:-$HOME/.cache}/yb-extract; fi

print_if_found() {
    for folder in "$@"; do
        if [ -x "$folder/initdb" ] && [ -x "$folder/postgres" ]; then echo "$folder"; exit 0; fi
    done
}

from_conda_forge() {
    for tool in micromamba mamba conda; do
        command -v "$tool" >/dev/null || continue
        echo "Installing PostgreSQL $1 from conda-forge into $cache." >&2
        "$tool" create --yes --quiet --prefix "$cache/postgresql-$1" --override-channels --channel conda-forge \
            "postgresql=$1" tzdata >&2
        print_if_found "$cache/postgresql-$1/bin"
    done
}

if [ -n "${1:-}" ]; then
    chosen=YB_EXTRACT_PG$1_BIN
    print_if_found "${!chosen:-}" "/usr/lib/postgresql/$1/bin" "/usr/pgsql-$1/bin" "$cache/postgresql-$1/bin"
    from_conda_forge "$1"
    echo "PostgreSQL $1 needs micromamba, mamba or conda, or its folder in $chosen." >&2
    exit 1
fi

look() {
    on_path=$(command -v initdb || true)
    print_if_found "${YB_EXTRACT_PG_BIN:-}" ${on_path:+"$(dirname "$(realpath "$on_path")")"} \
        /usr/lib/postgresql/{1[4-9],2?}/bin /usr/pgsql-{1[4-9],2?}/bin \
        {/opt/homebrew,/usr/local,/home/linuxbrew/.linuxbrew}/opt/postgresql@{1[4-9],2?}/bin "$cache/postgresql-17/bin"
}

look
echo "This machine has no PostgreSQL server programs." >&2
if [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; then
    echo "Installing Debian's." >&2
    { apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes postgresql; } >&2
elif command -v brew >/dev/null; then
    echo "Installing Homebrew's." >&2
    brew install postgresql@17 >&2
else
    from_conda_forge 17
    if command -v apt-get >/dev/null && command -v sudo >/dev/null; then
        echo "Installing Debian's, with sudo." >&2
        { sudo apt-get update -qq && sudo apt-get install -qq --yes postgresql; } >&2
    fi
fi
look
echo "Install PostgreSQL 14 or later, or set YB_EXTRACT_PG_BIN to the folder that holds initdb." >&2
exit 1
