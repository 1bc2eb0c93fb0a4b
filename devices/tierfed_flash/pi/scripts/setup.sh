# Installs a card's kit. If it fails, systemd runs it again.
set -eu
root=${TIERFED_ROOT:-}
kit=$root/var/lib/tierfed-setup
log=$root/boot/firmware/tierfed-setup.log

join_wifi() {
    install -m 600 "$kit/wifi" "$root/etc/NetworkManager/system-connections/tierfed.nmconnection" &&
        raspi-config nonint do_wifi_country "$(cat "$kit/wifi-country")" &&
        nmcli connection reload &&
        rm "$kit/wifi"
}

# The log is where any computer can read it, for a Pi that never came up on the network.
{
    if [ -e "$kit/wifi" ]; then
        join_wifi || echo "Wi-Fi could not be set up"
    fi
    first_user=$(getent passwd 1000) || { echo "the Pi has no user yet"; exit 1; }
    sh "$kit/install.sh" "$(echo "$first_user" | cut -d: -f3)"
    sh "$root/opt/tierfed/switch.sh" start_next
} >"$log" 2>&1

systemctl --quiet disable tierfed-setup.service
rm -rf "$kit" "$root/etc/systemd/system/tierfed-setup.service"
[ -s "$log" ] || rm "$log"
