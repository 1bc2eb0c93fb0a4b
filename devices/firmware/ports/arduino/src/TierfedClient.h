// The tierfed client for Arduino. Use it from one task, and never from an interrupt.
#ifndef TIERFED_CLIENT_H
#define TIERFED_CLIENT_H

#include "TierfedBoard.h"
#include "tf_recording.h"
#include "tierfed.h"

class TierfedClient {
  public:
    TierfedClient() = default;
    TierfedClient(const TierfedClient &) = delete;
    TierfedClient &operator=(const TierfedClient &) = delete;

    // These three come before begin. The ring keeps the newest `floats / (values + targets)` recorded samples.
    void useRing(float *memory, size_t floats, uint32_t values, uint32_t targets = 1);
    void usePower(void (*read)(tf_power &reading)) { power_ = read; }
    void useProfile(const tf_profile &profile) { config_.profile = profile; }

    // Starts with what `tierfed flash` wrote to the board. If it returns false, statusText says why.
    bool begin(TierfedBoard &board, void *arena, size_t arenaSize);
    // Starts on any board, over a network that the sketch has started. The model is then kept in RAM only.
    bool begin(Client &network, const tf_settings &settings, void *arena, size_t arenaSize);

    // Call it from loop. It is brief, except while the board's own libraries connect, send or erase flash.
    tf_status step();
    const char *statusText() const;
    uint32_t idleFor() const;
    const char *id() const { return settings_.id ? settings_.id : ""; }

    // Each returns false, and keeps nothing, unless there is a ring for samples of that size.
    bool record(const float *x, size_t values, const float *y, size_t targets);
    bool record(const float *x, size_t values, uint32_t label);

    tf_status predict(const float *x, size_t values, float *outputs, size_t count);
    tf_status model(tf_model_info &info) const;

    // Gives up any task, tells the gateway when the board will be back, and disconnects until the next step.
    void sleep(uint32_t seconds);
    void stop();

  private:
    bool start(const TierfedFlash &flash, void *arena, size_t arenaSize);
    bool joinSamples(const TierfedFlash::Region &region);
    bool fail(const char *problem);
    bool running() const { return !problem_; }

    static TierfedClient &self(void *context) { return *static_cast<TierfedClient *>(context); }
    static int openStream(void *context);
    static int readStream(void *context, uint8_t *bytes, size_t most);
    static int writeStream(void *context, const uint8_t *bytes, size_t most);
    static void closeStream(void *context);
    static uint32_t countSamples(void *context);
    static void readSample(void *context, uint32_t index, float *x, float *y);

    tf_client client_{};
    tf_config config_{};
    tf_settings settings_{};
    tf_recording recording_{};
    tf_ring ring_{};
    TierfedBoard *board_ = nullptr;
    Client *network_ = nullptr;
    void (*power_)(tf_power &) = nullptr;
    uint32_t wroteAt_ = 0;
    tf_status status_ = TF_BAD_CONFIG;
    const char *problem_ = "begin has not been called";
    const char *obstacle_ = nullptr;
};

#endif
