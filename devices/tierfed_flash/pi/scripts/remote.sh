# What `tierfed flash` runs over SSH: this file, then a call of one function.
# Standard input is a line with sudo's password, and perhaps a kit. TIERFED_ROOT puts every path under another folder.
set -eu
IFS= read -r password
root=${TIERFED_ROOT:-}

as_root() {
    if [ "$(id -u)" = 0 ]; then
        "$@" </dev/null
    elif [ -z "$password" ]; then
        sudo -n "$@" </dev/null
    else
        printf '%s\n' "$password" | sudo -S -p '' "$@"
    fi
}

remove_unit() {
    if [ -e "$root/etc/systemd/system/$1" ]; then
        as_root systemctl --quiet disable --now "$1"
        as_root rm "$root/etc/systemd/system/$1"
    fi
}

survey() {
    set +e
    echo
    echo "tierfed machine=$(uname -m)"
    echo "tierfed bits=$(getconf LONG_BIT)"
    echo "tierfed free=$(df -Pk "$root/var" | awk 'NR == 2 { print $4 }')"
    echo "tierfed format=$(cat "$root/opt/tierfed/format")"
    echo "tierfed release=$(cat "$root/opt/tierfed/current/release")"
    [ -e "$root/etc/systemd/system/tierfed.service" ] && echo "tierfed service=yes"
    [ -d "$root/opt/tierfed/previous" ] && echo "tierfed previous=yes"
    [ -d "$root/run/systemd/system" ] && echo "tierfed systemd=yes"
    as_root true && echo "tierfed root=yes"
    command -v cc >/dev/null && echo "tierfed compiler=yes"
    python3 -c 'import sys; assert sys.version_info >= (3, 11); print("tierfed python=%d.%d" % sys.version_info[:2])'
    python3 -c 'import ensurepip, venv' && echo "tierfed venv=yes"
    return 0
}

receive() {
    kit=$(mktemp -d "$root/var/tmp/tierfed.XXXXXX")  # /tmp may be in RAM.
    trap 'rm -rf "$kit"' EXIT
    trap 'exit 1' HUP INT PIPE TERM
    tar -xmf - -C "$kit"
    remove_unit tierfed-setup.service  # A card's unfinished setup would later undo this one.
    as_root env TIERFED_ROOT="$root" sh "$kit/install.sh" "$(id -u)"
    as_root rm -rf "$root/var/lib/tierfed-setup"
}

switch() {
    as_root env TIERFED_ROOT="$root" sh "$root/opt/tierfed/switch.sh" "$1"
}

uninstall() {
    remove_unit tierfed-setup.service
    remove_unit tierfed.service
    as_root rm -rf "$root/opt/tierfed" "$root/etc/tierfed" "$root/var/lib/tierfed-setup"
    as_root systemctl daemon-reload
}

# With --unit, systemd's own lines about each restart would crowd out the client's.
journal() {
    started=$(cat "$root/opt/tierfed/started")
    as_root journalctl --quiet --since "@$started" --lines 50 --output cat --no-pager _SYSTEMD_UNIT=tierfed.service
}

