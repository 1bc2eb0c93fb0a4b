# Changes over between clients. The argument is one of the three functions at the end.
#   next/      the settings, unit and samples that install.sh has made ready
#   previous/  those of the client that ran before, with a copy of its state, until the new one has joined
set -eu
exec </dev/null
umask 022
root=${TIERFED_ROOT:-}
home=$root/opt/tierfed
etc=$root/etc/tierfed
state=$root/var/lib/tierfed
unit=$root/etc/systemd/system/tierfed.service

# A newer client may convert these files to a format that the older one cannot read.
# The recorded samples are not among them, since the user's application goes on adding to those.
STATE_FILES="agent.db agent.db-wal agent.db-shm agent.db-journal arrays models slot0 slot1"

copy_state() {
    for name in $STATE_FILES; do
        rm -rf "${2:?}/$name"
        if [ -e "$1/$name" ]; then
            cp -a "$1/$name" "$2/$name"
        fi
    done
}

set_aside() {
    rm -rf "$home/previous.new"
    mkdir -m 700 "$home/previous.new" "$home/previous.new/state"
    cp -a "$etc" "$home/previous.new/etc"
    cp "$unit" "$home/previous.new/tierfed.service"
    ln -s "$(readlink "$home/current")" "$home/previous.new/release"
    copy_state "$state" "$home/previous.new/state"
    if [ ! -d "$home/data" ]; then
        touch "$home/previous.new/had-no-data"
    fi
    sync -f "$home"
    rm -rf "$home/previous"
    mv "$home/previous.new" "$home/previous"
}

# Puts the settings, unit and release that are in a folder in place, and starts the client.
run_from() {
    user=$(sed -n 's/^User=//p' "$1/tierfed.service")
    rm -rf "$etc.new"
    cp -a "$1/etc" "$etc.new"
    rm -rf "$etc"
    mv "$etc.new" "$etc"
    if [ -d "$home/data" ]; then
        find "$home/data" -mindepth 1 -maxdepth 1 -exec chown -hR "$user" {} +
    fi
    mkdir -p "$state"
    chmod 700 "$state"
    chown -R "$user" "$state"
    ln -sfn "$(readlink "$1/release")" "$home/current"
    cp "$1/tierfed.service" "$unit"
    date +%s.%6N >"$home/started"
    systemctl daemon-reload
    systemctl --quiet enable tierfed.service
    systemctl restart tierfed.service
}

remove_unused_releases() {
    for release in "$home"/releases/*; do
        case $release in
        "$(readlink "$home/current")" | "$(readlink "$home/previous/release")") ;;
        *) rm -rf "$release" ;;
        esac
    done
    sync -f "$home"
}

start_next() {
    if [ -e "$unit" ] && [ -d "$etc" ] && [ -e "$home/current" ]; then
        systemctl stop tierfed.service
        trap 'systemctl restart tierfed.service' EXIT
        set_aside
        trap - EXIT
    fi
    rm -rf "$home/starting"
    mv "$home/next" "$home/starting"
    if [ -d "$home/starting/data" ]; then
        if [ -d "$home/data" ] && [ -d "$home/previous" ]; then
            mv "$home/data" "$home/previous/data"
        fi
        rm -rf "$home/data"
        mv "$home/starting/data" "$home/data"
    fi
    run_from "$home/starting"
    rm -rf "$home/starting"
    remove_unused_releases
}

keep() {
    rm -rf "$home/previous"
    remove_unused_releases
}

go_back() {
    if [ -d "$home/next" ]; then
        # The client has not been changed yet, though it may have been stopped.
        rm -rf "$home/next"
        systemctl restart tierfed.service
    else
        [ -e "$home/previous/release" ] || { echo "it has no earlier client" >&2; exit 1; }
        systemctl stop tierfed.service
        if [ -d "$home/previous/data" ]; then
            rm -rf "$home/data"
            mv "$home/previous/data" "$home/data"
        elif [ -e "$home/previous/had-no-data" ]; then
            rm -rf "$home/data"
        fi
        copy_state "$home/previous/state" "$state"
        run_from "$home/previous"
        sync -f "$home"
        rm -rf "$home/previous" "$home/starting"
    fi
    remove_unused_releases
}

exec 9>"$home/lock"
flock -w 60 9 || { echo "another installation is under way" >&2; exit 1; }
trap '' HUP PIPE # A dropped connection must not leave the change half made.
"$1"
