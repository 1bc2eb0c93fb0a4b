#include "TierfedClient.h"

// A Client's write waits until it has taken everything, so a step gives it no more than a TCP segment.
static const size_t MOST_AT_ONCE = 1400;
static const uint32_t LINGER_MILLISECONDS = 100;
static const uint32_t FAREWELL_MILLISECONDS = 2000;

static uint32_t now() { return static_cast<uint32_t>(millis()); }

void TierfedClient::useRing(float *memory, size_t floats, uint32_t values, uint32_t targets) {
    if (!running()) tf_ring_init(&ring_, memory, memory ? floats : 0, values, targets);
}

bool TierfedClient::begin(TierfedBoard &board, void *arena, size_t arenaSize) {
    stop();
    TierfedFlash flash{};
    if (const char *problem = board.mapFlash(flash)) return fail(problem);
    switch (tf_settings_read(&settings_, flash.settings.bytes, flash.settings.size)) {
    case TF_SEAL_OK: break;
    case TF_SEAL_ABSENT: return fail("the board has no settings; write them with `tierfed flash`");
    case TF_SEAL_OTHER_VERSION: return fail("the settings come from another version of tierfed than this library");
    default: return fail("the settings are damaged; write them again with `tierfed flash`");
    }
    board_ = &board;
    if (!start(flash, arena, arenaSize)) return false;
    const char *problem = board.startNetwork(settings_);
    return !problem || fail(problem);
}

bool TierfedClient::begin(Client &network, const tf_settings &settings, void *arena, size_t arenaSize) {
    stop();
    if (!settings.id || !settings.host || !settings.port) return fail("the settings need an id, a host and a port");
    settings_ = settings;
    board_ = nullptr;
    network_ = &network;
    return start(TierfedFlash{}, arena, arenaSize);
}

bool TierfedClient::start(const TierfedFlash &flash, void *arena, size_t arenaSize) {
    if (!arena) return fail("there is no memory for the arena; ask for less");
    if (!joinSamples(flash.samples)) return false;
    tf_settings_apply(&settings_, &config_);
    config_.arena = arena;
    config_.arena_size = arenaSize;
    config_.context = this;
    config_.milliseconds = [](void *) { return now(); };
    config_.power = [](void *context, tf_power *reading) {
        if (self(context).power_) self(context).power_(*reading);
    };
    config_.stream = tf_stream{this, openStream, readStream, writeStream, closeStream};
    config_.storage = flash.storage;
    tf_status status = tf_init(&client_, &config_);
    if (status != TF_OK) return fail(tf_status_text(status));
    status_ = TF_OFFLINE;
    problem_ = obstacle_ = nullptr;
    return true;
}

bool TierfedClient::fail(const char *problem) {
    problem_ = problem;
    status_ = TF_BAD_CONFIG;
    return false;
}

// The samples in flash come first, so that their places stay the same while the ring fills.
bool TierfedClient::joinSamples(const TierfedFlash::Region &region) {
    tf_seal seal = tf_recording_open(&recording_, region.bytes, region.size);
    if (seal != TF_SEAL_OK && seal != TF_SEAL_ABSENT) {
        return fail("the samples in flash cannot be read; write them again with `tierfed flash --data`");
    }
    config_.samples = tf_samples{this, recording_.values, recording_.targets, countSamples, readSample};
    if (!ring_.values) return true;
    if (!ring_.capacity || !ring_.targets) return fail("the ring cannot hold one sample and its target");
    if (seal == TF_SEAL_OK && (ring_.values != recording_.values || ring_.targets != recording_.targets)) {
        return fail("the ring's samples have another size than those in flash");
    }
    config_.samples.values = ring_.values;
    config_.samples.targets = ring_.targets;
    return true;
}

uint32_t TierfedClient::countSamples(void *context) {
    return self(context).recording_.count + self(context).ring_.count;
}

void TierfedClient::readSample(void *context, uint32_t index, float *x, float *y) {
    TierfedClient &client = self(context);
    uint32_t flashed = client.recording_.count;
    tf_samples source = index < flashed ? tf_recording_samples(&client.recording_) : tf_ring_samples(&client.ring_);
    source.read(source.context, index < flashed ? index : index - flashed, x, y);
}

bool TierfedClient::record(const float *x, size_t values, const float *y, size_t targets) {
    if (!ring_.capacity || values != ring_.values || targets != ring_.targets) return false;
    tf_ring_record(&ring_, x, y);
    return true;
}

bool TierfedClient::record(const float *x, size_t values, uint32_t label) {
    float y = static_cast<float>(label);
    return record(x, values, &y, 1);
}

int TierfedClient::openStream(void *context) {
    TierfedClient &client = self(context);
    if (client.board_) client.network_ = client.board_->network();
    if (!client.network_) {
        client.obstacle_ = "waiting for the network";
        return 0;
    }
    // Some clients give a negative number for a failure.
    bool connected = client.network_->connect(client.settings_.host, client.settings_.port) > 0;
    if (connected) client.obstacle_ = nullptr;
    else if (client.settings_.tls)
        client.obstacle_ = "cannot reach the MQTT server, or does not accept its certificate";
    else client.obstacle_ = "cannot reach the MQTT server";
    return connected ? 1 : -1;
}

// Clients differ in what read returns when nothing has come, so only `connected` tells of a loss.
int TierfedClient::readStream(void *context, uint8_t *bytes, size_t most) {
    Client &network = *self(context).network_;
    int moved = network.available() > 0 ? network.read(bytes, most) : 0;
    if (moved > 0) return moved;
    return network.connected() ? 0 : -1;
}

int TierfedClient::writeStream(void *context, const uint8_t *bytes, size_t most) {
    Client &network = *self(context).network_;
    size_t moved = network.write(bytes, most < MOST_AT_ONCE ? most : MOST_AT_ONCE);
    self(context).wroteAt_ = now();
    if (moved > most) return -1;
    if (moved) return static_cast<int>(moved);
    return network.connected() ? 0 : -1;
}

void TierfedClient::closeStream(void *context) {
    if (self(context).network_) self(context).network_->stop();
}

tf_status TierfedClient::step() {
    if (running()) status_ = tf_step(&client_);
    return status_;
}

const char *TierfedClient::statusText() const {
    if (problem_) return problem_;
    return status_ == TF_OFFLINE && obstacle_ ? obstacle_ : tf_status_text(status_);
}

uint32_t TierfedClient::idleFor() const { return running() ? tf_idle_for(&client_) : UINT32_MAX; }

tf_status TierfedClient::predict(const float *x, size_t values, float *outputs, size_t count) {
    return running() ? tf_predict(&client_, x, values, outputs, count) : TF_NO_MODEL;
}

tf_status TierfedClient::model(tf_model_info &info) const {
    return running() ? tf_model(&client_, &info) : TF_NO_MODEL;
}

// It lingers, because closing a socket can discard what has just been written to it.
void TierfedClient::sleep(uint32_t seconds) {
    if (!running()) return;
    tf_sleep(&client_, seconds);
    uint32_t began = now();
    wroteAt_ = began;
    while (status_ != TF_OFFLINE && now() - wroteAt_ < LINGER_MILLISECONDS && now() - began < FAREWELL_MILLISECONDS) {
        step();
        delay(1);
    }
    stop();
}

void TierfedClient::stop() {
    if (!running()) return;
    tf_stop(&client_);
    status_ = TF_OFFLINE;
}
