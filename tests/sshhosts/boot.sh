# What a host does when it boots. host.py gives it the variables.
hostname "$name"
mount -t sysfs sysfs /sys

# What the host keeps of this machine waits in /run, while the folders above it are covered.
mount -t tmpfs -o mode=755 tmpfs /run
mkdir /run/home /run/dev
mount --bind "$disk" /run/home
IFS=:
for folder in $read_only $writable; do
    mkdir -p "/run/kept$folder"
    mount --bind "$folder" "/run/kept$folder"
done
for folder in $covered; do mount -t tmpfs -o mode=755 tmpfs "$folder"; done
for folder in $read_only $writable; do
    mkdir -p "$folder"
    mount --bind "/run/kept$folder" "$folder"
done
for folder in $read_only; do mount -o remount,bind,ro "$folder"; done
unset IFS
mkdir -p "$home" /var/empty /var/tmp
mount --bind /run/home "$home"

mount -t tmpfs -o mode=755 tmpfs /run/dev
cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /run/dev
cp -a /dev/fd /dev/stdin /dev/stdout /dev/stderr /run/dev
mount --bind /run/dev /dev
mkdir /dev/pts /dev/shm
mount -t devpts -o newinstance,ptmxmode=666 devpts /dev/pts
ln -s pts/ptmx /dev/ptmx
mount -t tmpfs tmpfs /dev/shm
chmod 1777 /tmp /var/tmp

for file in passwd group hosts nsswitch.conf; do mount --bind "$etc/$file" "/etc/$file"; done
cat /proc/sys/kernel/random/uuid >/run/boot_id
mount --bind /run/boot_id /proc/sys/kernel/random/boot_id

# It returns once it listens.
"$sshd" -f "$etc/sshd_config" -E "$etc/sshd.log"
until [ -s /run/sshd.pid ]; do sleep 0.01; done
