/* The messages that the client sends to the gateway. */
#ifndef TF_OUTBOX_H
#define TF_OUTBOX_H

#include "tf_basics.h"

/* These bits of `client->owes` say which messages are yet to be sent. */
enum { TF_OWES_DECLINE = 1, TF_OWES_RESULT = 2, TF_OWES_REPORT = 4 };

/* Notes that the task or model of that name is to be declined. The reason must outlive the call. */
void tf_decline(tf_client *client, const char *name, const char *reason);
/* Says whether any message is waiting to be sent. */
bool tf_has_mail(const tf_client *client);
/* Sends waiting messages for as long as the stream takes them. */
void tf_send_mail(tf_client *client);
/* Notes that a routine report is to be sent, if its time has come. */
void tf_report_if_due(tf_client *client);

#endif
